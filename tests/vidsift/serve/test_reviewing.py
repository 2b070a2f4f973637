"""Tests that each action of `Review` has the intended effect on the labels that training sees."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from core_jax.errors import UserError
from core_jax.label_noise.review import apply_review
from core_jax.schema import Moment, Pair
from tests.helpers.serving import (
    HTML_INJECTION_TEXT,
    apply_verdicts,
    raise_disk_full,
    read_csv_by_qid,
    replace_audit,
    write_retrained_run,
)
from vidsift.serve.reviewing import Review, VerdictConflictError

STORED_DIRECTORY = Path(__file__).parents[2] / "stored"


def make_option_columns(pair):
    return {"options": list(pair.options), "answer": pair.answer}


def review_first_five_labels(review):
    review.confirm("a0.0")
    review.reject("a0.1")
    review.accept("a1.0")
    review.confirm("a1.1", text=f" {HTML_INJECTION_TEXT}\n", window=(9.004, 25), duration=20)
    review.confirm("a2.0", text="a door opens", window=(0, 4))  # These equal the label's values.


def test_review_reports_its_progress(moment_run):
    review = Review(moment_run)
    assert review.file() is None
    assert review.find_next_unreviewed_index() == 0
    review_first_five_labels(review)
    assert review.count_verdicts() == {"correct": 2, "irrelevant": 1, "corrected": 2}
    assert [item.qid for item in review.list_reviewed_items(2)] == ["a2.0", "a1.1"]
    assert review.find_next_unreviewed_index() == 5
    assert review.find_next_unreviewed_index(after=9) == 5


def test_verdicts_change_the_training_labels(moment_run, moment_labels):
    review_first_five_labels(Review(moment_run))
    labels_by_qid = apply_verdicts(Review(moment_run), moment_labels)
    assert "a0.1" not in labels_by_qid
    assert labels_by_qid["a0.0"] == moment_labels[0]
    assert labels_by_qid["a1.0"].windows == ((1, 5),)
    assert labels_by_qid["a1.1"].text == HTML_INJECTION_TEXT
    assert labels_by_qid["a1.1"].windows == ((9, 20),)


def test_review_writes_only_the_verdict_file(moment_run):
    original_audit = (moment_run / "audit.csv").read_bytes()
    review_first_five_labels(Review(moment_run))
    Review(moment_run).file()
    assert (moment_run / "audit.csv").read_bytes() == original_audit
    assert [path.name for path in moment_run.glob("verdicts*")] == ["verdicts.csv"]


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"text": " "}, "the query is empty"),
        ({"window": (3, 3.001)}, "does not end after it starts"),
        ({"window": (21, 22), "duration": 20}, "starts after the video ends"),
        ({"answer": "yes"}, "no answer to correct"),
    ],
)
def test_confirm_does_not_save_an_invalid_correction(moment_run, changes, expected_message):
    with pytest.raises(UserError, match=expected_message):
        Review(moment_run).confirm("a0.0", **changes)
    assert not (moment_run / "verdicts.csv").exists()


def test_undo_reverts_one_verdict_at_a_time(moment_run):
    review = Review(moment_run)
    review.accept("a0.0")
    review.reject("a0.0")
    assert review.undo("a0.0").window == (1, 5)
    assert Review(moment_run).undo("a0.0").verdict == ""  # As after a restart of the server.
    assert read_csv_by_qid(moment_run / "verdicts.csv") == {}
    with pytest.raises(UserError, match="no verdict to undo"):
        review.undo("a0.0")


def test_review_loses_no_verdict_with_concurrent_writers(moment_run, moment_labels):
    reviews = [Review(moment_run), Review(moment_run)]
    outdated_version = reviews[1].get_item("a0.0").version
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Review.reject, reviews * 5, [label.qid for label in moment_labels]))
    assert len(read_csv_by_qid(moment_run / "verdicts.csv")) == 10
    with pytest.raises(VerdictConflictError, match="marked irrelevant elsewhere"):
        reviews[1].confirm("a0.0", version=outdated_version)
    assert reviews[0].count_verdicts()["irrelevant"] == 10


def test_review_is_unchanged_by_a_failed_write(moment_run, monkeypatch):
    review = Review(moment_run)
    review.confirm("a0.0")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*verdicts\.csv"):
        review.reject("a0.1")
    assert list(read_csv_by_qid(moment_run / "verdicts.csv")) == ["a0.0"]
    assert review.get_item("a0.1").verdict == ""


def test_second_review_includes_the_verdicts_of_the_first(moment_run, moment_labels):
    first_review = Review(moment_run)
    first_review.reject("a0.0")
    first_review.confirm("a0.1", text="a yak", window=(9, 19))
    first_review.confirm("a1.1", text="an ox")
    reviewed_labels, verdicts = apply_review(moment_labels, first_review.file(), {})
    for name in "verdicts.csv", "audit.csv":
        (moment_run / name).unlink()
    replace_audit(moment_run, reviewed_labels, verdicts=verdicts)

    second_review = Review(moment_run)
    item = second_review.get_item("a0.1")
    assert (item.text, item.window) == ("a yak", (9, 19))
    second_review.confirm("a0.1")
    second_review.confirm("a1.1", text="a door opens")
    second_review.reject("a2.0")
    # The dataset is either the original one, or one from `prepare --review` with the first review.
    for dataset_labels, dataset_verdicts in (moment_labels, {}), (reviewed_labels, verdicts):
        labels, _ = apply_review(dataset_labels, second_review.file(), dataset_verdicts)
        labels_by_qid = {label.qid: label for label in labels}
        assert not {"a0.0", "a2.0"} & labels_by_qid.keys()
        assert labels_by_qid["a0.1"].text == "a yak"
        assert labels_by_qid["a0.1"].windows == ((9, 19),)
        assert labels_by_qid["a1.1"].text == "a door opens"


def test_confirm_restores_a_label_that_an_earlier_review_removed(moment_run, moment_labels):
    Review(moment_run).reject("a0.1")
    second_review = Review(write_retrained_run(moment_run, moment_labels))
    item = second_review.get_item("a0.1")
    assert (item.verdict, item.window) == ("irrelevant", (8, 20))
    second_review.confirm("a0.1", window=(9, 20))
    assert apply_verdicts(second_review, moment_labels)["a0.1"].windows == ((9, 20),)
    assert second_review.undo("a0.1").verdict == "irrelevant"


@pytest.mark.parametrize(
    "options",
    [
        ("red", "", "green", "blue"),
        ("", "B. Smith | A. Jones", "green", "a | b"),
        ("red", "blue", "green", *map(str, range(30))),
    ],
)
def test_review_resolves_an_option_letter_as_training_does(qa_run, options):
    pair = Pair(0, "v", "Which?", options[-1], options=options)
    replace_audit(qa_run, [pair], make_option_columns)
    (qa_run / "verdicts.csv").write_text("qid,verdict,corrected_answer\n0,corrected,C\n")
    review = Review(qa_run)
    item = review.get_item(0)
    assert item.options == [option for option in options if option]
    assert item.answer == apply_verdicts(review, [pair])["0"].answer == "green"


def test_confirm_restricts_only_a_multiple_choice_answer(qa_run):
    pairs = [Pair(0, "v", "What?", "a | b", options=("c", "a | b")), Pair(1, "v", "Who?", "he")]
    replace_audit(qa_run, pairs, make_option_columns)
    review = Review(qa_run)
    assert review.get_item(0).options == ["c", "a | b"]
    with pytest.raises(UserError, match="one of the options"):
        review.confirm(0, answer="d")
    review.confirm(0, answer="c")
    review.confirm(1, answer="she")
    assert [pair.answer for pair in apply_verdicts(review, pairs).values()] == ["c", "she"]


def test_accept_requires_a_proposal(qa_run):
    with pytest.raises(UserError, match="proposes no other answer"):
        Review(qa_run).accept("a0.0")


def test_confirm_corrects_only_the_text_of_a_label_without_a_window(moment_run):
    labels = [Moment(0, "v", "skating")]
    replace_audit(moment_run, labels, lambda _: {})
    review = Review(moment_run)
    with pytest.raises(UserError, match="no window to correct"):
        review.confirm(0, window=(0, 1))
    review.confirm(0, text="surfing")
    assert apply_verdicts(Review(moment_run), labels)["0"].text == "surfing"


@pytest.mark.parametrize("fixture_name", ["v1/moments", "v2/moments", "v2/qa"])
def test_review_lists_an_old_format_run_by_descending_suspicion(fixture_name, tmp_path):
    review = Review(shutil.copytree(STORED_DIRECTORY / fixture_name / "run", tmp_path / "run"))
    suspicions = [item.suspicion for item in review.items()]
    assert len(suspicions) == 48
    assert suspicions == sorted(suspicions, reverse=True)
    rejected_item = review.reject(review.items(0, 1)[0].qid)
    assert read_csv_by_qid(review.file())[rejected_item.qid]["video"] == rejected_item.video


def test_review_reports_a_truncated_audit(moment_run):
    audit_path = moment_run / "audit.jsonl"
    audit_path.write_bytes(audit_path.read_bytes()[:-9])
    with pytest.raises(UserError, match="damaged"):
        Review(moment_run)


def test_review_reports_a_missing_audit(moment_run):
    (moment_run / "audit.jsonl").unlink()
    with pytest.raises(UserError, match="has no audit"):
        Review(moment_run)
