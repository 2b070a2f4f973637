"""Trains a grid of configs and seeds, and tabulates the results. Importing it does not import JAX.

Example:
    ```python
    rows = [Row("Plain", "moments", data), Row("ReCorrect", "moments:recorrect", data)]
    results = run_sweep(Sweep("Does it help?", rows, seeds=(0, 1, 2)), "sweep")
    print(format_markdown(results))
    ```
"""

from vidsift.sweep.grid import Row, Sweep, controls, load_sweep, varying
from vidsift.sweep.results import Results
from vidsift.sweep.runner import run_sweep
from vidsift.sweep.tables import format_markdown

__all__ = [
    "Results",
    "Row",
    "Sweep",
    "controls",
    "format_markdown",
    "load_sweep",
    "run_sweep",
    "varying",
]
