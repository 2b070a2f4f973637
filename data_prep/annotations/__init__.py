"""Readers of annotation files, in their publishers' layouts or as plain tables."""
