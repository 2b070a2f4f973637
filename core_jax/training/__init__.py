"""The training loop and its parts: optimizers, checkpoints, logging and batched inference."""
