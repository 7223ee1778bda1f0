"""Layered reconstruction from single-photon histograms."""
