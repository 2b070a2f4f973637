"""Infrastructure for resumable commands: saved state, protection of outputs and worker threads."""
