"""Tests of `models.spl.sensor`."""
