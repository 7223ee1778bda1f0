"""Compute processes and the channel between a parent and its child."""
