"""Highlight detection: rated clips, the saliency loss, and the benchmarks' metrics."""
