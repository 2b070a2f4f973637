"""Multi-process jobs: cluster detection, JAX initialization and collective operations."""
