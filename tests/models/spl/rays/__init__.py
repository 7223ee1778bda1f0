"""Tests of `models.spl.rays`."""
