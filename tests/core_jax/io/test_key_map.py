"""Tests for the maps between field names and stored keys."""

from dataclasses import dataclass
from typing import NamedTuple

import pytest

from core_jax.io.key_map import KeyMap


@dataclass(frozen=True)
class DataclassRecord:
    name: str
    row_count: int = 0


class TupleRecord(NamedTuple):
    name: str
    row_count: int = 0


pytestmark = pytest.mark.parametrize("record_class", [DataclassRecord, TupleRecord])


def make_key_map(record_class):
    return KeyMap(record_class, row_count="rows", name="title")


def test_to_dict_writes_stored_keys_in_declared_order(record_class):
    key_map = make_key_map(record_class)
    assert list(key_map.to_dict(record_class("a", 2)).items()) == [("rows", 2), ("title", "a")]
    assert key_map.stored_keys == ["rows", "title"]


def test_from_dict_reads_stored_keys(record_class):
    assert make_key_map(record_class).from_dict({"title": "a", "rows": 2}) == record_class("a", 2)


def test_from_dict_uses_default_for_absent_key(record_class):
    assert make_key_map(record_class).from_dict({"title": "a"}) == record_class("a", 0)


def test_from_dict_refuses_absent_required_key(record_class):
    with pytest.raises(TypeError, match="name"):
        make_key_map(record_class).from_dict({"rows": 2})


def test_from_dict_refuses_field_name_as_key(record_class):
    with pytest.raises(TypeError, match="unknown keys: row_count"):
        make_key_map(record_class).from_dict({"title": "a", "row_count": 2})


def test_key_map_refuses_keys_that_do_not_match_fields(record_class):
    with pytest.raises(TypeError, match="does not match its fields: count, row_count"):
        KeyMap(record_class, name="title", count="rows")
