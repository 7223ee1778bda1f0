"""The implementation of each `echosweep` command, in one module per command."""
