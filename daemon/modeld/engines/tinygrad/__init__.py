"""The fused step as a tinygrad JIT: tracing it, searching its kernels, and running it on any device."""
