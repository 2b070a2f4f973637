"""The built-in sweeps. Each module has a `get_sweep`, which `vidsift sweep --config=NAME` calls.

A `get_sweep` takes the text after the colon in `--config` as `options`, and a parameter for each
`--data [NAME=]DIR`. It takes the values of `--row` as `extra_configs` if they need more than one
appended row each. docs/guides/sweeps.md lists the sweeps. Titles and row names identify a sweep's
directory and its runs, so changing one prevents existing sweeps from resuming.
"""
