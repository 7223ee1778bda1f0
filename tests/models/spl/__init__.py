"""Tests of `models.spl`."""
