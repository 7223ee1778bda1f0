"""The kernel interface of a reconstruction, and its Numba and Triton implementations."""
