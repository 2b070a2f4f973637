"""The Python API: loading a model, encoding videos, and querying them."""
