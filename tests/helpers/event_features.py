"""One-column features that mark an event, for checking where resampling puts it in time."""

import numpy as np


def make_event_rows(row_count, event_start, event_stop):
    """Returns one column that is 2 in rows `event_start` to `event_stop` - 1, and 1 elsewhere."""
    rows = np.ones((row_count, 1), np.float16)
    rows[event_start:event_stop] = 2
    return rows


def get_event_times(rows, duration):
    """Returns the event's [start, end] in seconds for each column of evenly spaced `rows`."""
    event_indices = [np.flatnonzero(column > 1.5) for column in rows.T]
    row_ranges = np.array([[indices[0], indices[-1] + 1] for indices in event_indices])
    return (row_ranges * duration / len(rows)).tolist()
