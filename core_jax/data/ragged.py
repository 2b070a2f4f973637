"""A table with rows of unequal length, so that one long row does not pad all the others."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Int

# A row is an outlier if it is longer than this multiple of the 90th percentile of the lengths.
LENGTH_OUTLIER_RATIO = 2
# A batch with an outlier is padded to the typical length times a power of this factor.
PADDING_GROWTH_FACTOR = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Ragged(np.lib.mixins.NDArrayOperatorsMixin):
    """Rows of unequal length, usually one for each label.

    Row `i` is `values[starts[i] : starts[i] + lengths[i]]`. NumPy functions and arithmetic
    operators convert the whole table with `to_padded`.

    Attributes:
        values: The storage of the entries. Rows may share entries and be in any order.
        starts: The offset of each row in `values`.
        lengths: The number of entries in each row.
    """

    values: np.ndarray
    starts: Int[np.ndarray, " rows"]
    lengths: Int[np.ndarray, " rows"]

    # NumPy's type stubs declare this abstract. At run time, the operators only need `__array__`.
    __array_ufunc__: ClassVar[Any]

    @classmethod
    def from_rows(
        cls, rows: Sequence[Any], dtype: Any, entry_shape: tuple[int, ...] = ()
    ) -> Ragged:
        """Returns a table of `rows`, whose entries have `dtype` and the shape `entry_shape`."""
        lengths = np.array([len(row) for row in rows], np.int32)
        values = np.concatenate([np.asarray(row, dtype).reshape(-1, *entry_shape) for row in rows])
        return cls(values, compute_row_starts(lengths), lengths)

    def select_rows(self, rows: np.ndarray) -> Ragged:
        """Returns the rows that the indices or mask `rows` select, without copying `values`."""
        return Ragged(self.values, self.starts[rows], self.lengths[rows])

    @property
    def flat_values(self) -> np.ndarray:
        """The entries of all rows, concatenated in row order."""
        return self.values[self.starts[self.row_ids] + self.column_indices]

    @property
    def row_ids(self) -> Int[np.ndarray, " entries"]:
        """The row index of each entry of `flat_values`."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def column_indices(self) -> Int[np.ndarray, " entries"]:
        """The index within its row of each entry of `flat_values`."""
        return np.arange(self.lengths.sum()) - compute_row_starts(self.lengths)[self.row_ids]

    def with_flat_values(self, entries: np.ndarray) -> Ragged:
        """Returns a table with the same row lengths, whose `flat_values` are `entries`."""
        return Ragged(entries, compute_row_starts(self.lengths), self.lengths)

    def replace_rows(self, rows: Mapping[int, np.ndarray]) -> Ragged:
        """Returns a copy in which each row index in `rows` has the entries that it maps to."""
        indices = list(rows)
        lengths = self.lengths.copy()
        lengths[indices] = list(map(len, rows.values()))
        starts = self.starts.copy()
        starts[indices] = len(self.values) + compute_row_starts(lengths[indices])
        values = np.concatenate([self.values, *rows.values()], dtype=self.values.dtype)
        return Ragged(values, starts, lengths)

    def reduce_rows(self, operation: np.ufunc, entries: np.ndarray) -> np.ndarray:
        """Returns one reduction for each row. No row may be empty.

        Args:
            operation: The reduction, such as `np.add`.
            entries: The values to reduce, aligned with `flat_values`.
        """
        return operation.reduceat(entries, compute_row_starts(self.lengths))

    @functools.cached_property
    def typical_max_length(self) -> int:
        """The length of the longest row that is not an outlier, and at least 1."""
        limit = LENGTH_OUTLIER_RATIO * np.quantile(self.lengths, 0.9, method="lower")
        return int(self.lengths.max(initial=1, where=self.lengths <= limit))

    def compute_padded_width(self, max_length: int) -> int:
        """Returns the padded width of a batch whose longest row has `max_length` entries.

        Each distinct width compiles the step again, so there are only a few.
        """
        width = self.typical_max_length
        while width < max_length:
            width = min(PADDING_GROWTH_FACTOR * width, self.shape[1])
        return width

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `to_padded()`: `(rows, longest row or 1, *entry_shape)`."""
        return len(self), int(self.lengths.max(initial=1)), *self.values.shape[1:]

    def to_padded(self) -> np.ndarray:
        """Returns the rows as one array, with zeros after the end of each row."""
        padded = np.zeros(self.shape, self.values.dtype)
        padded[self.row_ids, self.column_indices] = self.flat_values
        return padded

    def __len__(self) -> int:
        return len(self.lengths)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.to_padded(), dtype)


def compute_row_starts(lengths: Int[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
    """Returns the offset of each row if rows of these `lengths` are stored consecutively."""
    return np.cumsum(lengths, dtype=np.int32) - lengths


def pad_to_shape(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Returns `array` with zeros appended to each axis until it has `shape`."""
    if array.shape == tuple(shape):
        return array
    return np.pad(array, [(0, target - size) for size, target in zip(array.shape, shape)])
