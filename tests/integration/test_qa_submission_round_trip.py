"""Open questions from an annotation file to a submission file, and back to predictions."""

import pytest

from core_jax.io import files
from data_prep.label_readers import QA_READER
from vqa_jax.answers import Answer
from vqa_jax.submissions import build_qa_submissions


def read_questions(directory, rows):
    """Writes `rows` of video, qid and question to a file in `directory`, and reads that file."""
    path = directory / "questions.csv"
    files.write_text(path, "\n".join(["video,qid,question", *rows]))
    return QA_READER.read_annotations(path, allow_unlabeled=True)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["v,1,who", "w,1,where"], {"v": {"1": "a man"}, "w": {"1": "home"}}),
        (
            ["v,x,who", "w,y,where"],
            [{"question_id": "x", "answer": "a man"}, {"question_id": "y", "answer": "home"}],
        ),
    ],
    ids=["next_oe", "activitynet_qa"],
)
def test_open_submission_round_trips_in_benchmark_format(rows, expected, tmp_path):
    questions = read_questions(tmp_path, rows)
    answers = [Answer("a man", 0.5), Answer("home", 0.5)]
    assert build_qa_submissions(questions.labels, answers) == {".json": expected}
    files.write_json(tmp_path / "submission.json", expected)
    predictions = QA_READER.read_predictions(tmp_path / "submission.json", questions)
    assert list(predictions.values()) == ["a man", "home"]


def test_open_submission_preserves_qids_if_few_repeat(tmp_path):
    rows = ["v,a,who", "v,a,who", "w,b,who", "x,c,who", "y,d,who", "z,d,who", "u,e,who"]
    labels = read_questions(tmp_path, rows).labels
    records = build_qa_submissions(labels, [Answer("a man", 0.5)] * len(labels))[".json"]
    assert [record["question_id"] for record in records] == list("abcdde")
