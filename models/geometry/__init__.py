"""Coordinate frames and grids that several models share."""
