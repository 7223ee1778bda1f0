"""The `cpu` engine: fused, multi-threaded Numba kernels."""
