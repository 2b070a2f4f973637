"""Explicit maps between the fields of a class and the keys of its stored form."""

import dataclasses
from collections.abc import Mapping
from typing import Any


class KeyMap[T]:
    """Converts a dataclass or named tuple to and from a dict whose keys are fixed.

    The stored keys are part of a file format, so they must not follow Python's field names. A field
    that is renamed or added without an entry here fails at import, before it can change a file.

    Args:
        record_class: A dataclass or named tuple.
        **stored_keys: The stored key of every field, in the order in which the keys are written.

    Raises:
        TypeError: If `stored_keys` does not name exactly the fields of `record_class`.
    """

    def __init__(self, record_class: type[T], /, **stored_keys: str) -> None:
        if mismatched := stored_keys.keys() ^ _get_field_names(record_class):
            raise TypeError(
                f"the key map of {record_class.__name__} does not match its fields: "
                f"{', '.join(sorted(mismatched))}"
            )
        self._record_class = record_class
        self._field_names = {key: name for name, key in stored_keys.items()}

    @property
    def stored_keys(self) -> list[str]:
        """The stored keys in order, such as for the header of a table."""
        return list(self._field_names)

    def to_dict(self, record: T) -> dict[str, Any]:
        """Returns the fields of `record` under their stored keys. Values are not converted."""
        return {key: getattr(record, name) for key, name in self._field_names.items()}

    def from_dict(self, stored: Mapping[str, Any]) -> T:
        """Returns the record for `stored`. A field whose key is absent takes its default.

        Raises:
            TypeError: If `stored` has an unknown key, or lacks that of a field with no default.
        """
        if unknown_keys := stored.keys() - self._field_names.keys():
            raise TypeError(f"unknown keys: {', '.join(sorted(unknown_keys))}")
        arguments = {self._field_names[key]: value for key, value in stored.items()}
        return self._record_class(**arguments)


def _get_field_names(record_class: Any) -> set[str]:
    if dataclasses.is_dataclass(record_class):
        return {field.name for field in dataclasses.fields(record_class)}
    return set(record_class._fields)
