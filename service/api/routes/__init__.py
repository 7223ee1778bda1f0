"""The HTTP routes, with one module for each resource."""
