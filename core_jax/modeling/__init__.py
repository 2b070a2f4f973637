"""Builds, applies, checks and measures any Linen or NNX model."""
