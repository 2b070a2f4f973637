"""The built-in ml_collections configs, which are installed as `vidsift.configs`."""
