"""Numerical building blocks behind the layers: precision, and platform-specific products."""
