"""Data preparation: turns videos and annotation files into TFDS datasets."""
