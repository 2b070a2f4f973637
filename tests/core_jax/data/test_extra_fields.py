"""Tests the encoding of a user's columns, and their keys in `batch.target`."""

import pytest

from core_jax.data.extra_fields import (
    INTERNAL_TARGET_PREFIX,
    encode_extra_fields,
    infer_field_specs,
)
from core_jax.schema import Label


def encode_fields(*label_fields):
    labels = [Label(qid, "", "", fields=fields) for qid, fields in enumerate(label_fields)]
    return encode_extra_fields(labels, infer_field_specs(labels))


def test_encode_extra_fields_pads_empty_or_uneven_lists():
    targets = encode_fields({"x": [[1], [2, 3]]}, {"x": []}, {})
    zeros = [[0, 0], [0, 0]]
    assert targets["x"].to_padded().tolist() == [[[1, 0], [2, 3]], zeros, zeros]
    assert targets["x_mask"].to_padded().sum(axis=(1, 2)).tolist() == [3, 0, 0]


@pytest.mark.parametrize("name", ["weight", "trusted", "windows", "answer", "no_text", "clip_odds"])
def test_encode_extra_fields_renames_documented_target(name):
    targets = encode_fields({name: 4})
    assert list(targets) == [f"{name}_column", f"{name}_column_mask"]
    assert targets[f"{name}_column"].tolist() == [4]


@pytest.mark.parametrize("name", ["fold", "clip_rating", "first_bank", "evidence_windows"])
def test_encode_extra_fields_keeps_name_of_unprefixed_internal_target(name):
    assert list(encode_fields({name: 4})) == [name, f"{name}_mask"]


def test_encode_extra_fields_never_returns_internal_key():
    targets = encode_fields({f"{INTERNAL_TARGET_PREFIX}fold": 4})
    assert len(targets) == 2
    assert not any(key.startswith(INTERNAL_TARGET_PREFIX) for key in targets)
