"""Data set statistics, augmentation and batch sampling."""
