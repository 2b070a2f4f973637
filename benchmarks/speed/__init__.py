"""Measurements of time and memory, for the tables in docs/results/speed.md."""
