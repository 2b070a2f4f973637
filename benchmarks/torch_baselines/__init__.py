"""Reference implementations of the models in PyTorch, which the benchmarks compare with."""
