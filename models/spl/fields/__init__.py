"""The neural field, its occupancy grid and the reference transient renderer."""
