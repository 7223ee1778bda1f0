"""Latency of every feature through the command line, HTTP and the client."""
