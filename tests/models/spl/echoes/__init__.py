"""Tests of `models.spl.echoes`."""
