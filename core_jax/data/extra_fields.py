"""Encodes the extra columns of an annotation file (`Label.fields`) as arrays for `batch.target`.

Numbers become float32 values, and texts become int32 category ids. `batch.target` has three
classes of keys, which cannot collide:

* The documented targets, which `RESERVED_TARGET_KEYS` lists.
* Targets that are private to a built-in task or method. They start with `INTERNAL_TARGET_PREFIX`.
* The user's columns, under the keys that `get_target_key` returns.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from core_jax.data.ragged import Ragged
from core_jax.schema import Label

logger = logging.getLogger(__name__)

MAX_CATEGORIES = 20_000
RESERVED_TARGET_KEYS = ("weight", "trusted", "windows", "answer", "no_text", "clip_odds")
INTERNAL_TARGET_PREFIX = "vidsift/"

# How one field is encoded, as stored in `inputs.json`. "list" is whether a value is a list, "item"
# is the shape of a list's entries, and "categories" is the sorted texts, or None for numbers.
FieldSpec = Mapping[str, Any]


def get_target_key(column_name: str) -> str:
    """Returns the key in `batch.target` of the user's column `column_name`.

    It is the name itself, with two exceptions: a reserved name gets the suffix `_column`, and a
    name that starts with `INTERNAL_TARGET_PREFIX` gets the prefix `column/`.
    """
    if column_name in RESERVED_TARGET_KEYS:
        return f"{column_name}_column"
    if column_name.startswith(INTERNAL_TARGET_PREFIX):
        return f"column/{column_name}"
    return column_name


def infer_field_specs(labels: Sequence[Label]) -> dict[str, Any]:
    """Returns a `FieldSpec` for each field of `labels`, except those that contain JSON objects.

    The nesting depth, and the choice between texts and numbers, follow the majority of the values.
    """
    specs = {}
    for name in sorted({name for label in labels for name in label.fields}):
        values = [label.fields[name] for label in labels if name in label.fields]
        scalars = [scalar for value in values for scalar in _iterate_scalars(value)]
        if any(isinstance(scalar, dict) for scalar in scalars):
            continue
        shape = _infer_shape(values)
        specs[name] = {
            "list": len(shape) > 0,
            "item": shape[1:],
            "categories": _infer_categories(scalars),
        }
    return specs


def encode_extra_fields(labels: Sequence[Label], specs: Mapping[str, FieldSpec]) -> dict[str, Any]:
    """Returns the targets for the fields of `labels`.

    Args:
        labels: The labels to encode.
        specs: The result of `infer_field_specs` for the training split.

    Returns:
        For each field, its values under its target key and a validity mask under `KEY_mask`. A
        missing value is 0. A list field is `Ragged`. Categories are numbered from 1, and 0 is a
        text that did not occur in training.
    """
    targets: dict[str, Any] = {}
    for name, spec in specs.items():
        ragged = _encode_field(labels, name, spec)
        valid_mask = np.isfinite(ragged.values)
        dtype = np.int32 if spec["categories"] else np.float32
        key = get_target_key(name)
        arrays: dict[str, Any] = {key: np.where(valid_mask, ragged.values, 0).astype(dtype)}
        if f"{key}_mask" not in specs:  # A column of that name takes precedence.
            arrays[f"{key}_mask"] = valid_mask
        for array_key, array in arrays.items():
            targets[array_key] = ragged.with_flat_values(array) if spec["list"] else array
    return targets


def _infer_shape(values: Sequence[Any]) -> list[int]:
    """Returns the largest shape among the non-empty `values` of the most common nesting depth."""
    shapes = [shape for shape in map(_get_nested_shape, values) if 0 not in shape] or [(0,)]
    [(depth, _)] = Counter(map(len, shapes)).most_common(1)
    return np.max([shape for shape in shapes if len(shape) == depth], axis=0).astype(int).tolist()


def _infer_categories(scalars: Sequence[Any]) -> list[str] | None:
    """Returns the most frequent `scalars` as sorted texts, or None unless a majority are texts."""
    text_count = sum(isinstance(scalar, str) for scalar in scalars)
    if 2 * text_count <= len(scalars):
        return None
    return sorted(text for text, _ in Counter(map(str, scalars)).most_common(MAX_CATEGORIES))


def _encode_field(labels: Sequence[Label], name: str, spec: FieldSpec) -> Ragged:
    """Returns a float32 row for each label, with NaN where a value is missing or invalid."""
    category_ids = {text: index for index, text in enumerate(spec["categories"] or (), 1)}
    rows = []
    invalid_qids = []
    for label in labels:
        try:
            rows.append(_encode_value(label.fields.get(name), spec, category_ids))
        except TypeError, ValueError, IndexError:
            rows.append(_encode_value(None, spec, category_ids))
            invalid_qids.append(label.qid)
    if invalid_qids:
        logger.warning(
            "The %s of %d label(s), such as qid %s, has another type or shape than in training, "
            "and is masked",
            name,
            len(invalid_qids),
            invalid_qids[0],
        )
    return Ragged.from_rows(rows, np.float32, tuple(spec["item"]))


def _encode_value(value: Any, spec: FieldSpec, category_ids: Mapping[str, int]) -> np.ndarray:
    """Returns `value` as an array with one row for each list entry, or one row for a scalar."""
    entries = value if spec["list"] and isinstance(value, list) else [value]
    entry_count = 0 if spec["list"] and value is None else len(entries)
    array = np.full((entry_count, *spec["item"]), np.nan)

    def write_entry(index: tuple[int, ...], entry: Any) -> None:
        if isinstance(entry, list):
            for position, child in enumerate(entry):
                write_entry((*index, position), child)
        elif entry is not None:
            full_index = index + (0,) * (array.ndim - len(index))
            array[full_index] = category_ids.get(str(entry), 0) if category_ids else entry

    write_entry((), entries)
    return array


def _get_nested_shape(value: Any) -> tuple[int, ...]:
    """Returns the shape of nested lists, taking the lexicographically largest of each level."""
    if not isinstance(value, list):
        return ()
    return len(value), *max(map(_get_nested_shape, value), default=())


def _iterate_scalars(value: Any) -> Iterator[Any]:
    """Yields the leaves of nested lists, except None."""
    if isinstance(value, list):
        for child in value:
            yield from _iterate_scalars(child)
    elif value is not None:
        yield value
