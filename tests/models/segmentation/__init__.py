"""Tests of `models.segmentation`."""
