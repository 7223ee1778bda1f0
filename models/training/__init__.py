"""Training: from labelled, posed sweeps to a checkpoint and its evaluation."""
