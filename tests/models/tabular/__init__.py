"""Tests of `models.tabular`."""
