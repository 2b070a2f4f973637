"""Pins the stored forms of labels and metadata, which are hashed into dataset fingerprints."""

import json

import pytest

from core_jax.data.migrations import parse_dataset_metadata
from core_jax.schema import DatasetMetadata, Moment, Pair, StreamMetadata, parse_label


@pytest.mark.parametrize(
    ("label", "stored"),
    [
        (
            Moment(1, "v", "a cat", ((0.5, 2.0),), fields={"speed": 3}),
            '{"qid": 1, "video": "v", "text": "a cat", "fields": {"speed": 3}, '
            '"windows": [[0.5, 2.0]]}',
        ),
        (
            Pair("v_7", "v", "who?", "cat", "what", ("cat", "dog"), ((1, 2),), "7", (0, 4)),
            '{"qid": "v_7", "video": "v", "text": "who?", "fields": {}, "answer": "cat", '
            '"type": "what", "options": ["cat", "dog"], "evidence": [[1, 2]], "own_qid": "7", '
            '"clip": [0, 4]}',
        ),
    ],
)
def test_label_round_trips_through_stored_form(label, stored):
    assert json.dumps(label.to_json()) == stored
    assert parse_label(json.loads(stored)) == label


def test_dataset_metadata_round_trips_through_stored_form():
    metadata = DatasetMetadata(
        "qa", (StreamMetadata("rgb", 8, "clip", 2.0),), "clip", 4, 6, True, 4
    )
    stored = (
        '{"task": "qa", "streams": [{"name": "rgb", "width": 8, "encoder": "clip", "fps": 2.0, '
        '"weights": null, "unit_length": true}], "text_encoder": "clip", "text_width": 4, '
        '"token_width": 6, "lower_case": true, "format_version": 4, "differs_from_legacy": false}'
    )
    assert json.dumps(metadata.to_json()) == stored
    assert parse_dataset_metadata(json.loads(stored)) == metadata
