"""Validation, reading and writing of capture files."""
