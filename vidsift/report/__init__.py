"""Writes HTML reports of runs, sweeps and datasets, and figures of runs. It does not import JAX.

`runs`, `sweeps` and `datasets` build the context of each page's Jinja template. `moments`,
`highlights` and `qa` are the task views: they have the same functions, which convert one task's
labels and predictions to the chart data of `charts`. `figure` uses the same views for a
qualitative figure, which `figure_drawing` draws.
"""

from vidsift.report.figure import WrittenFigure, write_figure
from vidsift.report.page import report

__all__ = ["WrittenFigure", "report", "write_figure"]
