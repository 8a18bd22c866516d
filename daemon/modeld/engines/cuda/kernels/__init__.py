"""Hand-written CUDA kernels for the patterns that take a driving model's time. tinygrad still makes all the others."""
