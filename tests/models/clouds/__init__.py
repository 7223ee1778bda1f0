"""Tests of `models.clouds`."""
