"""Tests for `vidsift score`, and for the `--column` option that it shares with `prepare`."""

import json
import logging
import subprocess
import sys
from pathlib import Path

import pytest

from core_jax.io.files import write_jsonl
from vidsift.cli import main

MOMENT_TRUTH = "a 0 20##late end\na 5 2##impossible\nb 0 4##unanswered\na 11 12##after the end\n"
SCORE_MOMENTS = ["score", "moments", "truth.txt", "p.jsonl"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("truth.txt").write_text(MOMENT_TRUTH)


def test_score_counts_rejected_annotations_as_missing(capsys, caplog):
    Path("durations.csv").write_text("video,duration\na,10\n")
    write_jsonl(
        "p.jsonl", [{"qid": qid, "pred_relevant_windows": [[0, 10]]} for qid in ("0", 1, 77)]
    )
    assert main([*SCORE_MOMENTS, "--durations=durations.csv", "--json"]) == 0
    metrics = json.loads(capsys.readouterr().out)
    assert (metrics["count"], metrics["missing"], metrics["mIoU"]) == (4, 3, 25)
    assert "counted as wrong: 1 in all: 2" in caplog.text
    assert "not in the truth: 1 in all: 77" in caplog.text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"qid": 0}, {"qid": 0}], "line 2: a second prediction for qid 0"),
        ([{"qid": 0, "vid": "b"}], "line 1: qid 0 is about video b here, and a in truth.txt"),
        ([{"qid": "x"}], "none of its qids"),
        ([{"qid": 0, "pred_relevant_windows": [0, 1]}], "line 1: pred_relevant_windows must be"),
        ([{"qid": 0, "pred_relevant_windows": [[0, float("nan"), 1]]}], "line 1: not a time"),
    ],
)
def test_score_refuses_invalid_predictions(capsys, rows, message):
    write_jsonl("p.jsonl", [{"pred_relevant_windows": [[0, 1, 1]], **row} for row in rows])
    assert main(SCORE_MOMENTS) == 1
    assert message in capsys.readouterr().err


def test_score_prints_metrics_for_table_with_truth_column(capsys):
    Path("qa.csv").write_text("video,question,answer\na,is it,yes\na,is it not,no\n")
    Path("p.csv").write_text("QID;Answer;Prediction\n1;no;YES\n0;yes;YES\n")
    assert main(["score", "qa", "qa.csv", "p.csv"]) == 0
    metrics = dict(line.split() for line in capsys.readouterr().out.splitlines())
    assert (metrics["count"], metrics["accuracy"]) == ("2", "50.00")


def test_score_logs_detected_format_of_both_files(caplog):
    caplog.set_level(logging.INFO)
    Path("truth.csv").write_text("uid,film,question,a0,a1,gold,note\n7,v,who,man,dog,B,x\n")
    write_jsonl("p.jsonl", [{"uid": 7, "reply": "dog", "seconds": 2}])
    assignments = ["qid=uid", "video=film", "answer=gold", "prediction=reply"]
    flags = [f"--column={assignment}" for assignment in assignments]
    assert main(["score", "qa", "truth.csv", "p.jsonl", *flags]) == 0
    assert caplog.messages[0] == (
        "Reading truth.csv: qid=uid, video=film, question=question, answer=gold; "
        "options in a0 to a1; answers are letters\n  Unused: note"
    )
    assert caplog.messages[2] == (
        "Reading p.jsonl: prediction_qid=uid, prediction=reply; predictions are texts\n"
        "  Unused: no metric reads seconds"
    )


def test_score_imports_no_slow_library():
    write_jsonl("p.jsonl", [{"qid": 0, "pred_relevant_windows": []}])
    program = f"""
import sys
from vidsift.cli import main
main({SCORE_MOMENTS})
slow_libraries = {{"jax", "tensorflow_datasets", "nltk", "h5py", "pydantic"}}
sys.exit(" ".join(slow_libraries & sys.modules.keys()) or 0)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "mIoU" in result.stdout


def test_score_equals_official_qvhighlights_scorer(shared, capsys):
    stem = shared / "formats" / "qvhighlights_val"
    paths = [f"{stem}.jsonl", f"{stem}_predictions.jsonl"]
    assert main(["score", "moments", *paths, "--json", "--details"]) == 0
    metrics = json.loads(capsys.readouterr().out)

    official = json.loads(Path(f"{stem}_metrics.json").read_text())
    expected = {name.removeprefix("MR-full-"): value for name, value in official["brief"].items()}
    for length in ("full", "short", "middle", "long"):
        for metric in ("R1", "mAP"):
            for threshold, value in official[length][f"MR-{metric}"].items():
                expected[f"MR-{length}-{metric}@{threshold}".removesuffix("@average")] = value
    assert len(expected) == 95
    assert {name: round(metrics[name], 2) for name in expected} == expected


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("anser=gold", "expected ROLE=NAME. The roles: qid, video"),
        ("answer", "expected ROLE=NAME"),
        ("prediction=x", "expected ROLE=NAME"),
        ("question=text", "no column text. Its columns: qid, video, question, answer."),
    ],
)
def test_prepare_refuses_unknown_role_or_column(capsys, assignment, message):
    Path("truth.csv").write_text("qid,video,question,answer\n1,a,what,dog\n")
    flags = ["--split=train=truth.csv", "--features=.", "--out=data", f"--column={assignment}"]
    assert main(["prepare", "qa", *flags]) == 1
    assert message in capsys.readouterr().err
