"""Triton implementations of the reconstruction kernels."""
