"""Speed comparisons with PyTorch, and the experiments behind the results in the manual."""
