"""The segmentation path from the API through the queue to a compute process."""
