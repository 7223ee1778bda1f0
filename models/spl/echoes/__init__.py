"""Detection of the near and far echo of every ray in a capture."""
