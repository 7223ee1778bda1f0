"""Evaluation of models and checkpoints on labelled data sets."""
