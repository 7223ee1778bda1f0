"""Tests of `models.js3c`."""
