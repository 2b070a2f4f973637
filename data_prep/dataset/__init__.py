"""The steps of building a dataset: reading features, aligning them, and writing examples."""
