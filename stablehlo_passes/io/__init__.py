"""Reads and writes modules, and the other files that the package keeps."""
