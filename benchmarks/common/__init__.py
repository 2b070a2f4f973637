"""Inputs, timers and mock servers that several benchmarks use."""
