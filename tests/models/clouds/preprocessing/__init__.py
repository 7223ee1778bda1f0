"""Tests of `models.clouds.preprocessing`."""
