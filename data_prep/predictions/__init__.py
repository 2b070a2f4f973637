"""Readers of prediction files, which they join to the labels of an annotation file."""
