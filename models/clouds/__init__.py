"""Point cloud containers, file formats, preprocessing and class schemes."""
