"""Reads the rows of a prediction file, and assigns roles to its columns.

In addition to files with one prediction in each row, these JSON layouts are accepted:

- `{qid: prediction}`, where a prediction is an answer, a window, a list of windows or an object.
- `{video: {qid: answer}}`, as in NExT-OE.
- `{column: {index: cell}}` and `{index: {column: cell}}`, as pandas writes.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from core_jax.errors import UserError
from core_jax.io import files, records
from core_jax.io.records import RecordFile
from core_jax.io.tables import ColumnAliases, normalize_column_name
from data_prep.annotations.annotation_set import AnnotationSet
from data_prep.annotations.column_aliases import QID_ALIASES, VIDEO_ALIASES
from data_prep.annotations.columns import (
    AliasesByRole,
    ColumnMap,
    ColumnOverrides,
    get_header_columns,
    select_columns,
)
from data_prep.predictions.matching import PREDICTION_QID_ROLE, PREDICTION_VIDEO_ROLE
from data_prep.predictions.windows import PREDICTED_WINDOWS_KEY

_RowsByKey = dict[str, dict[str, Any]]


def read_prediction_file(
    path: epath.PathLike,
    truth: AnnotationSet,
    value_roles: AliasesByRole,
    overrides: ColumnOverrides,
) -> tuple[RecordFile, ColumnMap]:
    """Returns the rows of a prediction file, and the columns of its qid, video and predictions.

    Args:
        path: The prediction file.
        truth: The annotations. A column that `--column` selected as their qid or video has the
            same role in this file.
        value_roles: The roles that contain the task's predictions.
        overrides: The user's `--column` options.

    Raises:
        UserError: If the file is unreadable, or has no qid column.
    """
    roles = {
        PREDICTION_QID_ROLE: ("qid", *QID_ALIASES),
        PREDICTION_VIDEO_ROLE: ("video", *VIDEO_ALIASES),
        **value_roles,
    }
    inherited_names = _get_inherited_names(truth)
    for role, names in inherited_names.items():
        roles[role] = (*names, *roles[role])
    header_columns = get_header_columns(roles, overrides, PREDICTION_QID_ROLE)
    file = _read_rows(path, truth, header_columns, value_roles)
    # Only the exact spelling distinguishes Video-MME's `videoID` from its `video_id`.
    exact_names = {
        role: names for role, names in inherited_names.items() if names[0] in file.column_names
    }
    columns = select_columns(file, roles, {**exact_names, **overrides})
    columns.require_roles(roles, PREDICTION_QID_ROLE)
    return file, columns


def _get_inherited_names(truth: AnnotationSet) -> dict[str, tuple[str, ...]]:
    """Returns the columns that `--column` selected as the truth's qid and video, by role here."""
    if not truth.parser:
        return {}
    columns = truth.parser.columns
    return {
        role: columns.columns_by_role[truth_role]
        for role, truth_role in ((PREDICTION_QID_ROLE, "qid"), (PREDICTION_VIDEO_ROLE, "video"))
        if truth_role in columns and truth_role in columns.explicit_roles
    }


def _read_rows(
    path: epath.PathLike,
    truth: AnnotationSet,
    header_columns: ColumnAliases,
    value_roles: AliasesByRole,
) -> RecordFile:
    """Returns a row for each prediction. `header_columns` has the names of the qid column."""
    if records.is_parquet(path):
        return records.read_parquet_file(path)
    text = files.read_text(path)
    if not records.is_json(text, path):
        return records.parse_table_file(text, path, header_columns)

    [(qid_name, qid_aliases)] = header_columns.items()
    qid_names = [qid_name, *qid_aliases]
    value_names = [name for names in value_roles.values() for name in names]
    column_keys = {normalize_column_name(name) for name in (*qid_names, *value_names)}
    numbered_values = list(files.iterate_json_values(text, path))
    values = [value for _, value in numbered_values]
    if len(values) == 1 and _is_column_oriented(values[0], column_keys):
        rows = _transpose_columns(values[0])
    elif values and all(_is_keyed(value, column_keys) for value in values):
        rows = _merge_keyed_objects(values, path, truth, column_keys)
    else:
        return RecordFile.from_objects(path, records.flatten_json_values(numbered_values, path))
    if not _is_keyed_by_pandas_index(rows, qid_names):
        rows = {key: {**row, qid_name: key} for key, row in rows.items()}
    items = ((f"{path}, entry {key}", row) for key, row in rows.items())
    return RecordFile.from_objects(path, items)


def _is_keyed(value: Any, column_keys: set[str]) -> bool:
    """Returns whether `value` is an object in which no key is a known column name."""
    return isinstance(value, dict) and column_keys.isdisjoint(map(normalize_column_name, value))


def _is_column_oriented(value: Any, column_keys: set[str]) -> bool:
    """Returns whether `value` is `{column: {index: cell}}`, the default of pandas."""
    if not isinstance(value, dict) or _is_keyed(value, column_keys):
        return False
    return all(isinstance(cells, dict) for cells in value.values())


def _is_keyed_by_pandas_index(rows: _RowsByKey, qid_names: Sequence[str]) -> bool:
    """Returns whether every key is an integer, and every row has a qid column of its own."""
    qid_keys = {normalize_column_name(name) for name in qid_names}
    return all(
        key.isdecimal() and not qid_keys.isdisjoint(map(normalize_column_name, row))
        for key, row in rows.items()
    )


def _transpose_columns(cells_by_column: dict[str, dict[str, Any]]) -> _RowsByKey:
    indices = dict.fromkeys(index for cells in cells_by_column.values() for index in cells)
    return {
        index: {name: cells.get(index) for name, cells in cells_by_column.items()}
        for index in indices
    }


def _merge_keyed_objects(
    objects: Sequence[dict[str, Any]],
    path: epath.PathLike,
    truth: AnnotationSet,
    column_keys: set[str],
) -> _RowsByKey:
    """Returns one row for each key. NExT-GQA's answer file and window file may be concatenated."""
    videos = {label.video for label in (*truth.labels, *truth.rejected_labels)}
    rows: _RowsByKey = {}
    for entries in objects:
        for key, entry in _iterate_entries(entries, videos, column_keys):
            row = rows.setdefault(key, {})
            # Later windows replace earlier ones. Any other column must occur only once.
            repeated_names = (row.keys() & entry.keys()) - {PREDICTED_WINDOWS_KEY}
            if repeated_names:
                raise UserError(
                    f"{path}, entry {key}: a second {min(repeated_names)}. Keep only one of them."
                )
            row.update(entry)
    return rows


def _iterate_entries(
    entries: dict[str, Any], videos: set[str], column_keys: set[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the qid and the row of each prediction in a keyed object."""
    for key, value in entries.items():
        if isinstance(value, list):
            is_single_window = bool(value) and not isinstance(value[0], list)  # As in NExT-GQA.
            yield key, {PREDICTED_WINDOWS_KEY: [value] if is_single_window else value}
        elif not isinstance(value, dict):
            yield key, {"prediction": value}
        elif key in videos and _is_keyed(value, column_keys):  # As in NExT-OE.
            for qid, answer in value.items():
                yield f"{key}_{qid}", {"prediction": answer}
        else:
            yield key, value
