"""Conversion of a point cloud to the input that a segmentation network expects."""
