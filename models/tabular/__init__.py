"""Dialect detection and row parsing for delimited text."""
