"""Estimation of the impulse responses and the pile-up parameters from a capture."""
