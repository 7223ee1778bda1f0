"""Scene-completion targets: generation from posed sweeps, and voxel file I/O."""
