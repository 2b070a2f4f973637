"""Answers in the formats of the benchmarks' own scorers and leaderboards. No JAX is imported.

| questions | file suffix | format |
|---|---|---|
| multiple-choice | `.json` | NExT-QA: `{"VIDEO_QID": {"prediction": 4}}` |
| the same, with evidence | `.ground.json` | NExT-GQA: `{"VIDEO_QID": [start, end]}` |
| open, numbered within each video | `.json` | NExT-OE: `{"VIDEO": {"QID": "an answer"}}` |
| other open ones | `.json` | ActivityNet-QA: `[{"question_id": "QID", "answer": "an answer"}]` |
"""

import itertools
from collections.abc import Sequence
from typing import Any

from core_jax.schema import Pair
from vqa_jax.answers import Answer

# Written for a question without a predicted window. NExT-GQA's scorer would skip a question that is
# absent, and would give [0, 0] an IoP of 1 if the true window starts at 0.
MISSING_WINDOW = (-1, -1)
MISSING_ANSWER = Answer("", None)

type AnsweredLabels = Sequence[tuple[Pair, Answer]]


def build_qa_submissions(
    labels: Sequence[Pair], answers: Sequence[Answer | None]
) -> dict[str, Any]:
    """Returns the content of each submission file by its suffix, with an entry for every label.

    Args:
        labels: The questions, which determine the format.
        answers: The best answer to each label. A label is unanswered if its entry is None or the
            sequence ends before it.
    """
    answered_labels = [
        (label, answer or MISSING_ANSWER)
        for label, answer in itertools.zip_longest(labels, answers)
    ]
    if any(label.options for label in labels):
        contents: dict[str, Any] = {".json": _build_next_qa_submission(answered_labels)}
        if any(answer.evidence for _, answer in answered_labels):
            contents[".ground.json"] = _build_next_gqa_submission(answered_labels)
        return contents
    if sum(map(_has_qid_within_video, labels)) > len(labels) / 2:
        return {".json": _build_next_oe_submission(answered_labels)}
    return {".json": _build_activitynet_qa_submission(answered_labels)}


def _build_next_qa_submission(answered_labels: AnsweredLabels) -> dict[str, Any]:
    """Returns each predicted option, and the true one, which NExT's scorers read from this file."""
    has_ground_truth = any(label.answer for label, _ in answered_labels)
    submission = {}
    for label, answer in answered_labels:
        entry = {"prediction": answer.choice}
        if has_ground_truth:
            entry["answer"] = _get_true_option_index(label)
        submission[label.submission_key] = entry
    return submission


def _build_next_gqa_submission(answered_labels: AnsweredLabels) -> dict[str, Any]:
    """Returns each predicted window as (start, end) in seconds."""
    return {
        label.submission_key: (answer.evidence or MISSING_WINDOW)[:2]
        for label, answer in answered_labels
    }


def _build_next_oe_submission(answered_labels: AnsweredLabels) -> dict[str, dict[str, str]]:
    """Returns each answer's text by video and then by qid."""
    submission: dict[str, dict[str, str]] = {}
    for label, answer in answered_labels:
        qid = label.source_qid or str(label.qid)
        submission.setdefault(label.video, {})[qid] = answer.answer
    return submission


def _build_activitynet_qa_submission(answered_labels: AnsweredLabels) -> list[dict[str, Any]]:
    """Returns a record for each answer, under the qid of the annotation file."""
    records = []
    for label, answer in answered_labels:
        qid = label.source_qid if _has_qid_within_video(label) else label.qid
        records.append({"question_id": qid, "answer": answer.answer})
    return records


def _get_true_option_index(label: Pair) -> int:
    """Returns the index of the true option, or -1 for a rejected label that has none."""
    if label.answer not in label.canonical_options:
        return -1
    return label.options.index(label.answer)


def _has_qid_within_video(label: Pair) -> bool:
    """Returns whether the annotation file's qid was not unique, so that `label.qid` replaced it."""
    return label.source_qid not in ("", str(label.qid))
