"""A street simulator that produces labelled sweeps with exact ground truth."""
