"""The voxel plan, sparse convolution layers, and the engines that compute them."""
