"""Labelled data sets: file discovery, class schemes, splits and in-memory scans."""
