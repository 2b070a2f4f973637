"""Readers and writers of text, JSON and table files, and parsers of the values in them."""
