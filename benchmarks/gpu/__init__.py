"""The tests and benchmarks for a machine with a GPU."""
