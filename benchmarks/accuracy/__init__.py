"""Experiments that measure accuracy, for the tables in docs/results/."""
