"""Tests of `models.spl.backends`."""
