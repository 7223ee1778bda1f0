"""Tests of `models.runtime`."""
