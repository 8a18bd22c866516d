"""The tuned path: the JIT's kernels, launched as one CUDA graph with no tinygrad at run time."""
