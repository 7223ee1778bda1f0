"""The subcommands of `echosweep simulate`."""
