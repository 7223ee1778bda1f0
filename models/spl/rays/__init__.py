"""Classification of rays from their echoes, and geometric checks on range images."""
