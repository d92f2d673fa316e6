"""Canonicalization, CSE and DCE, which other passes run before they match."""
