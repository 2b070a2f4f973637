"""Reading annotation files whose rows have saliency ratings."""

import pytest

from core_jax.io.files import write_jsonl
from data_prep.label_readers import MOMENT_READER

BASE_ROW = {"qid": 1, "vid": "a", "query": "a cat", "duration": 8}
RATED_ROW = BASE_ROW | {
    "relevant_windows": [[2, 6]],
    "relevant_clip_ids": [1, 2],
    "saliency_scores": [[4, 4, 4], [1, 2, 3]],
}


@pytest.mark.parametrize(
    ("invalid_fields", "expected_cause"),
    [
        ({"saliency_scores": [[1, 2, 3]]}, "lists of unequal length"),
        ({"saliency_scores": [[1, 2, 3], [1]]}, "saliency is not a list"),
        ({"saliency_scores": [["good"], ["bad"]]}, "saliency is not a list"),
        ({"relevant_clip_ids": [1, 1]}, "relevant_clip_ids are not distinct"),
        ({"relevant_clip_ids": [1, 4]}, "rates a clip after the video ends"),
        ({"clip_seconds": 0}, "clip_seconds is not a positive number"),
        ({"relevant_windows": None}, "a time is missing"),
    ],
)
def test_read_annotations_rejects_row_with_invalid_ratings(
    invalid_fields, expected_cause, tmp_path
):
    path = tmp_path / "labels.jsonl"
    write_jsonl(path, [RATED_ROW, RATED_ROW | {"qid": 2} | invalid_fields])
    annotations = MOMENT_READER.read_annotations(path)
    assert [label.fields["clip_count"] for label in annotations.labels] == [4]
    [rejected_row] = annotations.rejected_rows
    assert rejected_row.qid == 2
    assert rejected_row.cause.startswith(expected_cause)


def test_read_annotations_treats_label_field_as_ratings_without_windows(tmp_path):
    path = tmp_path / "labels.jsonl"
    write_jsonl(path, [BASE_ROW | {"label": ["0", "1"]}, BASE_ROW | {"qid": 2}])
    annotations = MOMENT_READER.read_annotations(path, None, True)
    assert [label.ground_truth for label in annotations.labels] == [[[0], [1]]]
    assert annotations.rejected_rows[0].cause.startswith("no saliency")


def test_read_annotations_keeps_label_field_beside_windows(tmp_path):
    path = tmp_path / "labels.jsonl"
    write_jsonl(path, [BASE_ROW | {"label": [0, 1], "relevant_windows": [[0, 1]]}])
    assert MOMENT_READER.read_annotations(path).labels[0].fields == {"label": [0, 1]}
