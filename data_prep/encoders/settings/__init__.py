"""Reads the JSON files of a model's directory into the settings of its towers."""
