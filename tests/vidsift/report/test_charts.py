"""Tests of the data behind a report's charts."""

import numpy as np
import pytest

from vidsift.report.charts import MAX_HISTOGRAM_BINS, build_histogram


@pytest.mark.parametrize(
    "values", [[3], [1, 2, 2], list(range(1000)), [0.5, 0.5], [-np.inf, 0.0, 1.0, np.inf]]
)
def test_build_histogram_counts_every_value(values):
    counts = build_histogram(np.array(values)).counts
    assert sum(counts) == len(values)
    assert len(counts) <= MAX_HISTOGRAM_BINS
