"""Tests of `models.spl.simulate`."""
