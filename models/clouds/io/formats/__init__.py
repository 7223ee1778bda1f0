"""One module for each file format, imported only when that format is used."""
