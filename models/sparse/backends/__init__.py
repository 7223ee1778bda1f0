"""The implementations of the sparse convolution engine interface."""
