"""Tests of `models.spl.calibration`."""
