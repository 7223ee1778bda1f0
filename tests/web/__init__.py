"""Browser tests of the web viewer against a real server."""
