"""`vidsift score` on files with rated clips."""

import json
import random
import statistics

import numpy as np
import pytest

from core_jax.io.files import read_jsonl, write_jsonl
from vidsift.cli import main

BASE_ROW = {"qid": 1, "vid": "a", "query": "a cat", "duration": 8}
WINDOW_ROW = BASE_ROW | {"relevant_windows": [[2, 6]]}
RATINGS_ONLY_ROW = BASE_ROW | {"label": [0, 1, 0, 0]}
RATED_ROW = WINDOW_ROW | {"relevant_clip_ids": [1, 2], "saliency_scores": [[4, 4, 4], [1, 2, 3]]}

WINDOW_PREDICTION = {"qid": 1, "pred_relevant_windows": [[2, 6, 1]]}
SALIENCY_PREDICTION = {"qid": 1, "pred_saliency_scores": [0, 1, 0, 0]}
FULL_PREDICTION = WINDOW_PREDICTION | SALIENCY_PREDICTION


def run_score_command(directory, label_rows, prediction_rows):
    """Returns the exit code of `vidsift score --json`."""
    label_path = directory / "truth.jsonl"
    prediction_path = directory / "predictions.jsonl"
    write_jsonl(label_path, label_rows)
    # `json.dumps` also writes NaN.
    prediction_path.write_text("".join(json.dumps(row) + "\n" for row in prediction_rows))
    return main(["score", "moments", str(label_path), str(prediction_path), "--json"])


def compute_reference_tvsum_precision(scores, ratings):
    """Returns the trapezoidal average precision of the top five clips, for one rater."""
    top_clips = sorted(zip(scores, ratings), reverse=True)[:5]
    hits = [rating > statistics.median_low(ratings) for _, rating in top_clips]
    precision = [1, *(np.mean(hits[: rank + 1]) for rank in range(5))]
    areas = [np.mean(precision[rank : rank + 2]) for rank in range(5) if hits[rank]]
    return np.mean(areas or [0])


@pytest.mark.parametrize(
    ("label_rows", "prediction_rows", "expected_warning", "expected_metrics"),
    [
        ([WINDOW_ROW], [FULL_PREDICTION], "scores is not scored where", {"mIoU": 100}),
        ([RATINGS_ONLY_ROW], [FULL_PREDICTION], "windows is not scored where", {"HL-mAP": 100}),
        ([RATED_ROW], [WINDOW_PREDICTION], "No prediction has pred_sal", {"HL-min-Good-mAP": None}),
        ([RATED_ROW], [SALIENCY_PREDICTION], "No prediction has pred_rel", {"mIoU": None}),
        ([RATED_ROW], [{"qid": 1, "pred_saliency_scores": [0, 1]}], "qid 1 has 2 for 4", {}),
        ([RATED_ROW], [WINDOW_PREDICTION | {"scores": [1]}], "no metric reads scores", {}),
        ([RATED_ROW], [{"qid": 1, "pred_relevant_windows": [[0, 2]] * 11}], "first 10 windows", {}),
        (
            [RATED_ROW, RATED_ROW | {"qid": 2}],
            [FULL_PREDICTION, WINDOW_PREDICTION | {"qid": 2}],
            "Missing pred_saliency_scores, so counted as wrong: 1 in all: 2",
            {"HL-min-Good-Hit1": 50, "mIoU": 100},
        ),
    ],
)
def test_score_warns_about_unscored_parts(
    label_rows, prediction_rows, expected_warning, expected_metrics, tmp_path, capsys, caplog
):
    assert run_score_command(tmp_path, label_rows, prediction_rows) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert expected_warning in caplog.text
    assert {name: metrics.get(name) for name in expected_metrics} == expected_metrics


@pytest.mark.parametrize(
    ("prediction_row", "expected_error"),
    [
        (WINDOW_PREDICTION, "can score only pred_saliency_scores"),
        ({"qid": 1, "pred_saliency_scores": [0, np.nan]}, "line 1: pred_saliency_scores must be"),
    ],
)
def test_score_rejects_prediction_without_valid_saliency(
    prediction_row, expected_error, tmp_path, capsys
):
    assert run_score_command(tmp_path, [RATINGS_ONLY_ROW], [prediction_row]) == 1
    assert expected_error in capsys.readouterr().err


def test_score_matches_reference_implementation_on_tvsum(shared, tmp_path, capsys):
    label_rows = read_jsonl(shared / "formats/tvsum_val.jsonl")
    rng = random.Random(0)
    prediction_rows = []
    rater_precisions = []
    for row in label_rows:
        scores = [rng.random() for _ in row["label"]]
        prediction_rows.append({"qid": row["qid"], "pred_saliency_scores": scores})
        for ratings in zip(*row["label"]):
            rater_precisions.append(compute_reference_tvsum_precision(scores, ratings))

    assert run_score_command(tmp_path, label_rows, prediction_rows) == 0

    metrics = json.loads(capsys.readouterr().out)
    assert metrics["HL-mAP"] == pytest.approx(100 * np.mean(rater_precisions))
    assert sum(name.startswith("domain/") for name in metrics) == 10
