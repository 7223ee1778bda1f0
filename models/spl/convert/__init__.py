"""Conversion of MATLAB, NumPy and sensor text files to captures."""
