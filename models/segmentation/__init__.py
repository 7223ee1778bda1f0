"""Point cloud segmentation, from the bytes of a file to the bytes of its labelled output."""
