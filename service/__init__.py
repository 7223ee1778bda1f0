"""The user-facing interfaces: the HTTP API, the command line and the web viewer."""

__version__ = "0.1.0"
