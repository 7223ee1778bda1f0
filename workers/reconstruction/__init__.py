"""The reconstruction worker and its compute processes."""
