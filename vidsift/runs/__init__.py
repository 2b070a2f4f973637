"""The run directory: its files, manifest, stored formats and code digests, and their readers."""
