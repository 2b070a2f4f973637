"""Task-independent tools for noisy labels: noise estimation, and applying a review."""
