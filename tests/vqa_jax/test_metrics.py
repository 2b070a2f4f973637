"""Tests of the QA metrics against values that were computed by hand."""

import sys

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from core_jax.schema import AnswerWithEvidence, Pair
from vqa_jax import wups
from vqa_jax.metrics import per_label, score

ANSWERS = st.sampled_from(["yes", "no", "dog"])
# The true answer, the predicted answer (None if it is missing), and the question type.
TYPED_CASES = [
    ("Yes", "yes.", "closed"),
    ("yes", "no", "closed"),
    ("no", "no", "closed"),
    ("no", None, "closed"),
    ("a dog", "The Dog", "open"),
]


def make_inputs(cases):
    """Returns labels and predictions from (true answer, predicted answer, optional type) tuples."""
    labels = []
    predictions = {}
    for qid, (true_answer, predicted_answer, *question_type) in enumerate(cases):
        labels.append(Pair(qid, "v", "q", true_answer, *question_type))
        if predicted_answer is not None:
            predictions[qid] = predicted_answer
    return labels, predictions


@pytest.fixture
def wordnet():
    try:
        wups.load_wordnet()
    except wups.WordNetUnavailableError:
        pytest.skip("needs WordNet: make resources")


def test_per_label_compares_normalized_answers():
    assert per_label(*make_inputs(TYPED_CASES)).tolist() == [1, 0, 1, 0, 1]


def test_per_label_distinguishes_options_that_differ_by_stop_word():
    options = ("teacher student", "teacher and student")
    labels = [Pair(qid, "v", "q", options[0], options=options) for qid in range(2)]
    assert per_label(labels, dict(enumerate(options))).tolist() == [1, 0]


def test_score_matches_manual_computation():
    expected = {
        "count": 5,
        "missing": 1,
        "accuracy": 60,
        "yes_no": 50,
        "others": 100,
        "mean": 75,
        "acc_dagger_yes": 50,
        "acc_dagger_no": 100 / 3,
        "type/closed": 50,
        "type/open": 100,
    }
    assert score(*make_inputs(TYPED_CASES), wups=False) == pytest.approx(expected)


@seed(0)
@given(st.lists(st.tuples(ANSWERS, ANSWERS), min_size=1))
def test_score_matches_confusion_counts(cases):
    labels, predictions = make_inputs(cases)
    metrics = score(labels, predictions, wups=False)
    assert metrics["accuracy"] == pytest.approx(100 * per_label(labels, predictions).mean())
    true_positives = cases.count(("yes", "yes"))
    false_positives = cases.count(("no", "yes"))
    false_negatives = cases.count(("yes", "no")) + cases.count(("yes", "dog"))
    total = true_positives + false_positives + false_negatives
    expected = pytest.approx(100 * true_positives / total) if total else None
    assert metrics.get("acc_dagger_yes") == expected


def test_score_omits_wups_without_nltk(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "nltk.corpus", None)
    monkeypatch.setattr(wups, "load_wordnet", wups.load_wordnet.__wrapped__)
    metrics = score(*make_inputs([("dog", "cat")]))
    assert not any("WUPS" in name for name in metrics)
    assert "python -m nltk.downloader wordnet" in caplog.text


@pytest.mark.parametrize(
    ("true_answer", "predicted_answer", "expected_at_0", "expected_at_0_9"),
    [
        ("dog", "cat", 85.71, 8.571),
        ("sofa", "couch", 100, 100),
        ("carton", "box", 94.12, 94.12),
        ("two", "three", 90, 90),  # The similarity equals the threshold, and is not below it.
        ("dog", "the dog cat", 85.71, 8.571),
        ("dog two", "three cat", 85.71 * 0.9, 8.571 * 0.9),
        ("quickly", "quickly", 100, 100),
        ("quickly", "slowly", 0, 0),
        ("dog", None, 0, 0),
    ],
)
def test_score_computes_wups_without_yes_no_questions(
    wordnet, true_answer, predicted_answer, expected_at_0, expected_at_0_9
):
    metrics = score(*make_inputs([(true_answer, predicted_answer), ("yes", "no")]))
    assert metrics["WUPS@0.0"] == pytest.approx(expected_at_0, rel=1e-3)
    assert metrics["WUPS@0.9"] == pytest.approx(expected_at_0_9, rel=1e-3)


def test_score_computes_grounding_metrics():
    cases = [  # The true windows, the predicted answer, and the predicted windows.
        ([(0, 10)], "yes", [[2, 4, 0.1], [0, 10, 0.9]]),  # The first window: IoU 0.2, IoP 1.
        ([(0, 3), (3.5, 50)], "yes", [[0, 10]]),  # IoU 0.3 with one, IoP 0.65 with the other.
        ([(0, 10)], "no", [[5, 15]]),  # IoU 1/3 and IoP 0.5, with a wrong answer.
        ([(0, 10)], "yes", [[10, 10]]),  # An instant inside the window: IoU 0, IoP 1.
        ([(0, 10)], "yes", [[11, 11]]),
        ([(0, 10)], "yes", []),
        ([], "yes", [[0, 1]]),  # Excluded, since it has no true window.
    ]
    labels = []
    predictions = {}
    for qid, (true_windows, answer, predicted_windows) in enumerate(cases):
        labels.append(Pair(qid, "v", "q", "yes", evidence=tuple(true_windows)))
        predictions[qid] = AnswerWithEvidence(answer, predicted_windows)
    metrics = score(labels, predictions)
    expected_sums = {"Acc@GQA": 3, "mIoP": 3.15, "IoP@0.5": 4, "mIoU": 0.5 + 1 / 3, "IoU@0.3": 2}
    sums = {name: metrics[name] * 6 / 100 for name in expected_sums}
    assert sums == pytest.approx(expected_sums)


def test_score_omits_grounding_metrics_without_predicted_windows():
    labels = [Pair(0, "v", "q", "yes", evidence=((0, 10),))]
    assert "mIoU" not in score(labels, {0: "yes"})
