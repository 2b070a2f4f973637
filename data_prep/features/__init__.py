"""Reads precomputed features, and batches and caches the features that vidsift extracts."""
