"""Tests of `models.spl.convert`."""
