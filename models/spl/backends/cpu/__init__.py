"""Numba implementations of the reconstruction kernels."""
