"""SemanticKITTI's scene completion grid, which lies ahead of the sensor in the sensor frame."""

GRID_ORIGIN_M = (0.0, -25.6, -2.0)  # The corner with the minimum x, y and z.
GRID_VOXEL_SIZE_M = 0.2
GRID_SHAPE = (256, 256, 32)
