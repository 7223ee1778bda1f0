"""Runs the `echosweep` command as `python -m service.cli`."""

from service.cli.main import main

if __name__ == "__main__":
    main()
