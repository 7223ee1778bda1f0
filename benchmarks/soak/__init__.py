"""Soak tests of the service under faults and under load."""
