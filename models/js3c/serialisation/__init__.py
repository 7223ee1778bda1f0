"""Checkpoints, exported model directories, and the conversion from one to the other."""
