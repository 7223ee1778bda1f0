"""Tests of `models.training.data`."""
