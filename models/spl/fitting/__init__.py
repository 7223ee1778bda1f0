"""Optimisation of the neural field on batches of rays."""
