"""Tests of `models.spl.evaluation`."""
