"""Tests of `models.clouds.io`."""
