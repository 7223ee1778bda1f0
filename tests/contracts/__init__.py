"""Compatibility tests of the public names, the stored formats and seeded results."""
