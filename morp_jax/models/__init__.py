"""Moment models. Those with weights are Flax modules that map a `Batch` to `Candidates`."""
