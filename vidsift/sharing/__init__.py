"""Exported models: writing them, and opening them from a directory or the Hugging Face Hub."""
