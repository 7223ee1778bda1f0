"""Servers, load generators and fault injection that tests and benchmarks share."""
