"""JS3C-Net: the segmentation and completion networks, their inputs and their stored formats."""
