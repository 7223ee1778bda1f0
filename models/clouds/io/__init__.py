"""Readers and writers for point cloud files and ROS bags."""
