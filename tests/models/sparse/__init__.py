"""Tests of `models.sparse`."""
