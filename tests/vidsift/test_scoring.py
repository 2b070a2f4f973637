"""Tests for scoring prediction files: what is accepted, what is refused, and how it counts."""

import json
from pathlib import Path

import pytest

from core_jax.errors import UserError
from data_prep.label_readers import QA_READER
from tests.helpers.input_files import write_input_file
from vidsift.scoring import score_files
from vqa_jax.answers import Answer
from vqa_jax.submissions import build_qa_submissions

ANIMALS = ["dog", "cat", "cow", "hen"]
OPEN_TRUTH = "qid,video,question,answer\n1,a,what,dog\n2,b,what,cat\n3,c,what,cow\n4,d,what,hen\n"
LETTER_TRUTH = "video,question,options,answer\n" + "".join(
    f"v,q,man|dog|owl,{letter}\n" for letter in "ABCB"
)
NEXT_QA_TRUTH = "video,question,answer,a0,a1,a2\nv,who,1,a man,a dog,an owl\nw,where,0,home,work,"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def score_contents(task_name, truth, predictions, columns=None, **arguments):
    """Writes both files, and returns their metrics.

    Args:
        task_name: "moments" or "qa".
        truth: The annotation file's text, or a list of values to write as JSON Lines.
        predictions: The same for the prediction file.
        columns: The column name for each role, as set by `--column`.
        **arguments: Passed to `score_files`.
    """
    return score_files(
        task_name,
        write_input_file(Path("truth"), truth),
        write_input_file(Path("predictions"), predictions),
        include_wups=False,
        column_overrides={role: [name] for role, name in (columns or {}).items()},
        **arguments,
    )


def make_open_truth(answers):
    return "video,question,answer\n" + "".join(f"v,q,{answer}\n" for answer in answers)


def make_rows(answers, column_name="prediction", first_qid=0):
    return [{"qid": qid, column_name: answer} for qid, answer in enumerate(answers, first_qid)]


# Multiple-choice answers.


@pytest.mark.parametrize(
    "predictions",
    [
        '{"qid": 0, "answer": "a dog", "choice": 0}\n{"qid": 1, "answer": "work", "choice": 1}',
        '{"qid": 0, "choice": 1}\n{"qid": 1, "choice": 1}',
        "qid,answer,prediction\n0,1,b\n1,0,B",
        "qid,answer_text,prediction\n0,a dog,a dog\n1,home,work",
        "qid,prediction\n0,a dog\n1,the moon",
        '{"v_0": {"prediction": 1, "answer": 1}, "w_1": {"prediction": 1, "answer": 0}}',
        '{"0": 1, "1": 1}',
        '{"v": {"0": "a dog"}, "w": {"1": "work"}}',
    ],
)
def test_score_is_same_for_every_choice_format(predictions):
    metrics = score_contents("qa", NEXT_QA_TRUTH, predictions)
    assert (metrics["accuracy"], metrics["missing"]) == (50, 0)
    assert metrics["chance"] == pytest.approx((100 / 3 + 50) / 2)


def test_score_reads_numeric_answers_with_choice_column_as_texts():
    truth = "video,question,answer_text,a0,a1,a2\nv,how many,1,2,0,1\nv,and then,0,1,2,0"
    rows = [{"qid": 0, "answer": "1", "choice": 2}, {"qid": 1, "answer": "0", "choice": 2}]
    assert score_contents("qa", truth, rows)["accuracy"] == 100


def test_score_reads_indices_with_base_of_truth():
    rows = [f"v,q,man|dog|owl,{answer}" for answer in (1, 2, 1, 3)]
    truth = "\n".join(["video,question,options,answer", *rows])
    assert score_contents("qa", truth, [{"0": 1, "1": 2, "2": 1, "3": 1}])["accuracy"] == 75


def test_score_reads_zero_based_submission_with_one_based_truth():
    truth = LETTER_TRUTH.translate(str.maketrans("ABC", "123"))
    labels = QA_READER.read_annotations(write_input_file(Path("truth"), truth)).labels
    submission = build_qa_submissions(labels, [Answer.from_fields("dog", 1.0, 1, None)] * 4)
    assert score_contents("qa", truth, [submission[".json"]])["accuracy"] == 50


def test_score_extracts_letters_from_sentences():
    rows = make_rows(["A", "B", "The answer is (C)", "Answer: A"])
    assert score_contents("qa", LETTER_TRUTH, rows)["accuracy"] == 75


def test_score_suggests_best_matching_format():
    rows = make_rows(["A", "unsure", "unsure", "unsure"])
    with pytest.raises(UserError, match="--column prediction_letter=prediction"):
        score_contents("qa", LETTER_TRUTH, rows)
    metrics = score_contents("qa", LETTER_TRUTH, rows, {"prediction_letter": "prediction"})
    assert metrics["accuracy"] == 25


def test_score_accepts_video_mme_columns():
    row = {
        "video_id": "001",
        "videoID": "xyz",
        "question_id": "001-1",
        "question": "q",
        "options": ["A. man", "B. dog"],
        "answer": "B",
    }
    assert score_contents("qa", [row], [row | {"pred": "B"}])["accuracy"] == 100


def test_score_equals_published_next_qa_results(shared):
    directory = shared / "formats"
    metrics = score_files(
        "qa", directory / "next_qa_val.csv", directory / "next_qa_val_predictions.json"
    )
    expected = {"accuracy": 49.74, "causal": 46.26, "temporal": 50.74, "descriptive": 59.33}
    assert {name: round(metrics[name], 2) for name in expected} == expected


# Open-ended answers.


def test_score_refuses_copy_of_truth_until_column_is_selected():
    rows = [row | {"reply": "cat"} for row in make_rows(ANIMALS, "answer", first_qid=1)]
    with pytest.raises(UserError, match=r"answer equals the truth.*reply the prediction"):
        score_contents("qa", OPEN_TRUTH, rows)
    assert score_contents("qa", OPEN_TRUTH, rows, {"prediction": "reply"})["accuracy"] == 25


def test_score_never_fills_missing_prediction_from_copy_of_truth():
    rows = make_rows(ANIMALS, "answer", first_qid=1)
    rows[0]["prediction"] = "cat"
    metrics = score_contents("qa", OPEN_TRUTH, rows)
    assert (metrics["accuracy"], metrics["missing"]) == (0, 3)


@pytest.mark.parametrize(("answers", "output"), [(["yes", "no"], True), ([2, 3], 2.4)])
def test_score_refuses_copy_of_truth_with_typed_predictions(answers, output):
    rows = [row | {"output": output} for row in make_rows(answers, "answer")]
    with pytest.raises(UserError, match="--column prediction=output"):
        score_contents("qa", make_open_truth(answers), rows)


def test_score_accepts_correct_answers_with_confidence_column():
    rows = [
        {"qid": "1.0", "question": "what", "answer": "The dog.", "confidence": 0.9},
        {"qid": 2.0, "question": "what", "answer": "cat", "confidence": 1},
    ]
    assert score_contents("qa", OPEN_TRUTH, rows)["accuracy"] == 50


def test_score_accepts_correct_answers_with_metadata_columns():
    metadata = {"rationale": "it barks", "model": "large"}
    rows = [row | metadata | {"gt": row["answer"]} for row in make_rows(ANIMALS, "answer")]
    assert score_contents("qa", make_open_truth(ANIMALS), rows)["accuracy"] == 100


@pytest.mark.parametrize(
    ("answers", "message"),
    [([17, 3], "vocabulary's indices"), (["It is a dog", "B"], "no value of prediction")],
)
def test_score_refuses_predictions_unlike_any_answer(answers, message):
    with pytest.raises(UserError, match=f"{message}.*Its columns: qid, prediction.*--column"):
        score_contents("qa", OPEN_TRUTH, make_rows(answers, first_qid=1))


@pytest.mark.parametrize(
    ("true_answers", "answers", "expected_accuracy"),
    [
        (ANIMALS * 3, ["yes"] * 12, 0),
        (ANIMALS, ["owl", "fox", "bee", "ant"], 0),
        ([*ANIMALS[:3], 2], [2] * 4, 25),
        ([1, 2, 3, 4], ["1.0", "2.0", "3.0", "3.0"], 75),
        (["True", "False"], [True, True], 50),
    ],
)
def test_score_accepts_weak_or_typed_open_answers(true_answers, answers, expected_accuracy):
    metrics = score_contents("qa", make_open_truth(true_answers), make_rows(answers))
    assert metrics["accuracy"] == expected_accuracy


def test_score_accepts_unknown_answers_only_in_vidsift_format():
    truth = make_open_truth(ANIMALS * 3)
    rows = [
        {"qid": qid, "video": "v", "question": "q", "answer": f"word{qid}"} for qid in range(12)
    ]
    assert score_contents("qa", truth, rows)["accuracy"] == 0
    with pytest.raises(UserError, match="no value of prediction"):
        score_contents("qa", truth, make_rows(row["answer"] for row in rows))


def test_score_pools_types_despite_misspelled_one():
    rows = [f"v,q,yes,{question_type}" for question_type in ("cw", "CW", "CW", "CW.")]
    truth = "\n".join(["video,question,answer,type", *rows])
    metrics = score_contents("qa", truth, "qid,prediction\n０,yes")
    assert metrics["causal"] == pytest.approx(100 / 3)


# Joining predictions to labels.


@pytest.mark.parametrize(
    "rows", ["v,1,a\nv,0,b\nw,0,b", "v,0,a\nv,1,b\nw,2,b"], ids=["file_qids", "row_indices"]
)
def test_score_joins_qids_that_count_within_each_video(rows):
    truth = "video,question,answer,qid,a0,a1\nv,q,0,1,a,b\nv,r,1,0,a,b\nw,q,1,0,a,b"
    assert score_contents("qa", truth, f"video,qid,prediction\n{rows}")["accuracy"] == 100


@pytest.mark.parametrize(
    "predictions",
    [
        {"0": {"qid": 1, "pred": "cat"}, "1": {"qid": 0, "pred": "dog"}},
        {"qid": {"0": 1, "1": 0}, "pred": {"0": "cat", "1": "dog"}},
    ],
)
def test_score_joins_pandas_json_on_qid_column(predictions):
    assert score_contents("qa", make_open_truth(ANIMALS), [predictions])["accuracy"] == 50


def test_score_accepts_repeated_prediction_for_duplicate_row():
    truth = "qid,video,start,end,query\n1,a,0,5,x\n2,b,10,15,y\n2,b,10,15,y"
    windows = [(1, [0, 5]), (2, [10, 15]), (2, [10, 15])]
    rows = [{"qid": qid, "pred_relevant_windows": [window]} for qid, window in windows]
    metrics = score_contents("moments", truth, rows)
    assert (metrics["count"], metrics["mIoU"]) == (2, 100)


def test_score_skips_only_unreadable_prediction(caplog):
    rows = make_rows([[[0, 5]], [[float("nan"), 15]]], "pred_relevant_windows")
    metrics = score_contents("moments", "a 0 5##x\nb 10 15##y", rows)
    assert (metrics["missing"], metrics["mIoU"]) == (1, 50)
    assert "Skipped 1 unreadable row(s), such as predictions, line 2" in caplog.text


def test_score_refuses_empty_prediction_file():
    truth_path = write_input_file(Path("truth.txt"), "a 0 5##x")
    with pytest.raises(UserError, match="it has no predictions"):
        score_files("moments", truth_path, write_input_file(Path("predictions.jsonl"), ""))


# Windows and evidence.


@pytest.mark.parametrize(
    ("predictions", "columns"),
    [
        ("qid,start,end,pred_start,pred_end\n0,2,6,3,6", {}),
        ("qid,start,end\n0,3,6", {"prediction_start": "start", "prediction_end": "end"}),
        ('qid,prediction\n0,"[(3, 6)]"', {}),
        ([{"0": [[3, 6, 0.9]]}], {}),
    ],
)
def test_score_is_same_for_every_window_format(predictions, columns):
    assert score_contents("moments", "v 2 6##text", predictions, columns)["mIoU"] == 75


def test_score_merges_concatenated_answer_and_window_files():
    truth = "video,question,answer,qid,a0,a1,start,end\nv,q,0,1,a,b,2,6\nw,q,0,1,a,b,2,6"
    answers = {"v_1": {"prediction": 0}, "w_1": {"prediction": 1}}
    windows = {"v_1": [3, 5], "w_1": [2, 6]}
    metrics = score_contents("qa", truth, json.dumps(answers) + json.dumps(windows))
    assert [metrics[name] for name in ("accuracy", "Acc@GQA", "mIoP", "mIoU")] == [50, 50, 100, 75]


def test_score_counts_null_submission_entries_as_missing():
    truth = "video,qid,question,a0,a1,answer,start,end\nv,1,q,man,dog,0,2,6\nw,1,q,man,dog,1,2,6"
    answers = {"v_1": {"prediction": 0, "answer": 0}, "w_1": {"prediction": None, "answer": 1}}
    windows = {"v_1": [2, 6], "w_1": [-1, -1]}
    metrics = score_contents("qa", truth, [answers, windows])
    assert [metrics[name] for name in ("accuracy", "missing", "mIoU")] == [50, 1, 50]


# Rejected annotations.


def test_score_counts_rejected_question_in_every_metric():
    lines = [
        "video,question,a0,a1,answer,type,start,end",
        "v,q,man,dog,man,CW,2,6",
        "v,r,man,dog,owl,CW,2,6",
        "Exported today",
    ]
    rows = [{"qid": qid, "answer": "man", "pred_relevant_windows": [[2, 6]]} for qid in (0, 1)]
    metrics = score_contents("qa", "\n".join(lines), rows, per_label_path="scores.csv")
    assert (metrics["count"], metrics["missing"]) == (2, 1)
    assert {metrics[name] for name in ("accuracy", "causal", "type/CW", "Acc@GQA", "mIoU")} == {50}


def test_score_groups_rejected_question_with_yes_no_questions():
    truth = "video,question,answer\nv,is it,yes\nv,is it not,"
    metrics = score_contents("qa", truth, [{"qid": 0, "answer": "yes"}])
    assert [metrics.get(name) for name in ("yes_no", "others", "mean")] == [50, None, 50]


@pytest.mark.parametrize(
    ("window_columns", "metric"),
    [({}, "HL-mAP"), ({"relevant_windows": [[0, 2]]}, "HL-min-Good-mAP")],
)
def test_score_counts_rejected_ratings_as_missing(window_columns, metric):
    row = {"vid": "a", "query": "q", "domain": "dog", **window_columns}
    truth = [row | {"saliency_scores": ratings} for ratings in ([4, 0], ["high"])]
    rows = make_rows([[1, 0], [1, 0]], "pred_saliency_scores")
    metrics = score_contents("moments", truth, rows, per_label_path="scores.csv")
    assert (metrics["count"], metrics["missing"], metrics[metric]) == (2, 1, 50)
