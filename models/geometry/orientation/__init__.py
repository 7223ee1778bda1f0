"""Estimation of the up direction and the unit of length from the points alone."""
