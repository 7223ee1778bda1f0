"""Evaluation of a reconstruction against a capture without the screen."""
