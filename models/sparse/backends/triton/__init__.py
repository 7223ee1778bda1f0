"""Sparse convolution on NVIDIA GPUs, with kernels written in Triton."""
