"""The `echosweep` command-line interface."""
