"""Storage formats, messages and transforms of ROS bags and MCAP files."""
