"""Resumable labelling of directories and ROS bags for `echosweep segment`."""
