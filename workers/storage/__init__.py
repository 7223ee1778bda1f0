"""The object store and temporary directories."""
