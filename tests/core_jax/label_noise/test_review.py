"""Tests the application of a reviewer's verdicts to labels."""

import pytest

from core_jax.errors import UserError
from core_jax.label_noise.review import apply_review
from core_jax.schema import Moment, Pair

PAIRS = [
    Pair(0, "00607", "who", "man"),
    Pair(1, "00607", "what", "cup"),
    Pair(2, "1E234", "where", "hall"),
    Pair(3, "b", "when", "now"),
]
PAIR_HEADER = "qid;video;question;verdict;corrected_question;corrected_answer\n"
MOMENTS = [Moment(0, "a", "sits", ((1, 2),)), Moment(1, "a", "stands", ((3, 4),))]
MOMENT_REVIEW = (
    "qid,verdict,corrected_query,corrected_start,corrected_end\n"
    "0,corrected,,,01:02.5\n1,corrected,jumps,0,\n"
)


def write_review(directory, text):
    path = directory / "audit.csv"
    path.write_text(text)
    return path


def review_labels(directory, labels, text):
    reviewed_labels, _ = apply_review(labels, write_review(directory, text), {})
    return reviewed_labels


def test_apply_review_accepts_spreadsheet_formatting(tmp_path):
    rows = (
        "2;1,00E+234;where;Ｃorrected;;kitchen\n1;607;what;IRRELEVANT;;\n"
        "0;607;who;correct;;\n3;b;when;;at what time;\n"
    )
    assert review_labels(tmp_path, PAIRS, PAIR_HEADER + rows) == [
        Pair(0, "00607", "who", "man"),
        Pair(2, "1E234", "where", "kitchen"),
        Pair(3, "b", "at what time", "now"),
    ]


def test_apply_review_keeps_uncorrected_moment_fields(tmp_path):
    assert review_labels(tmp_path, MOMENTS, MOMENT_REVIEW) == [
        Moment(0, "a", "sits", ((1, 62.5),)),
        Moment(1, "a", "jumps", ((0, 4),)),
    ]


def test_apply_review_rejects_reversed_window(tmp_path):
    with pytest.raises(UserError, match="line 3: does not end after it starts"):
        review_labels(tmp_path, MOMENTS, MOMENT_REVIEW.replace("jumps,0", "jumps,9"))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0;00607;who;wrong;;", "'wrong' is none of"),
        ("0;00607;who;corrected;;", "nothing in corrected_question"),
        ("0;00607;who;correct;;woman", "Did you mean corrected"),
        ("9;00607;who;irrelevant;;", "no usable label with qid '9'"),
        ("0;00607;what;irrelevant;;", "qid 0 is 'who' of video 00607"),
        ("0;00608;who;irrelevant;;", "qid 0 is 'who' of video 00607"),
        ("0;00607;who;correct;;\n0;00607;who;irrelevant;;", "second verdict"),
    ],
)
def test_apply_review_rejects_ambiguous_verdict(tmp_path, rows, message):
    with pytest.raises(UserError, match=rf"audit.csv, line \d: .*{message}"):
        review_labels(tmp_path, PAIRS, PAIR_HEADER + rows)


def test_apply_review_joins_float_qid(tmp_path):
    rows = "1.0;;;irrelevant;;\n2,0;;;irrelevant;;\n"
    assert [label.qid for label in review_labels(tmp_path, PAIRS, PAIR_HEADER + rows)] == [0, 3]


def test_apply_review_maps_legacy_indices_to_qids(tmp_path):
    labels = [Pair(1, "a", "who", "man"), Pair(2, "a", "what", "cup")]
    path = write_review(tmp_path, "qid,question,verdict\n1,what,irrelevant\n")
    reviewed_labels, verdicts = apply_review(labels, path, {}, {"0": 1, "1": 2})
    assert reviewed_labels == labels[:1]
    assert list(verdicts) == ["2"]


def test_apply_review_explains_how_to_restore_removed_label(tmp_path):
    path = write_review(tmp_path, "qid,verdict\n1,correct\n")
    with pytest.raises(UserError, match="qid 1 was removed as irrelevant"):
        apply_review([Pair(0, "a", "q")], path, {"1": {"verdict": "irrelevant"}})
