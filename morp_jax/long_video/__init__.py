"""Training and inference on long videos, which are split into overlapping chunks."""
