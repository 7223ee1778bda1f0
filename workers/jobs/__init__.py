"""Persistent job records, their maintenance and time estimates."""
