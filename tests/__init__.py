"""The test suite, whose packages mirror those of the source."""
