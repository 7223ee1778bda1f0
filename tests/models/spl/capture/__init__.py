"""Tests of `models.spl.capture`."""
