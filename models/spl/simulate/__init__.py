"""Simulation of single-photon captures with ground truth."""
