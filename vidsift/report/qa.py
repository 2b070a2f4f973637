"""The task view for video QA: converts its labels and predictions to chart data.

The functions have the signatures that `vidsift.report.moments` documents.
"""

import functools
from collections.abc import Sequence

import numpy as np

from core_jax.schema import AnswerWithEvidence, Pair
from vidsift.report import charts
from vidsift.report.charts import BarCharts, Histogram, TimelineTrack
from vidsift.runs.audit_reader import AuditRow
from vqa_jax.answers import normalize_answer


def build_ground_truth_track(label: Pair, name: str = "answer") -> TimelineTrack:
    """Returns a track called `name` with the answer of `label` and its first evidence window."""
    text = _format_answer(label.answer, label.evidence)
    return TimelineTrack(name, "truth", text=text, evidence=label.evidence)


def build_prediction_track(
    prediction: AnswerWithEvidence, score: float
) -> tuple[TimelineTrack, str]:
    """Returns a track with the answer in `prediction`, and the tag "right" if `score` > 0."""
    text = _format_answer(prediction, prediction.evidence)
    top_windows = [(start, end) for start, end, *_ in prediction.evidence[:1]]
    track = TimelineTrack("predicted", "model", text=text, evidence=top_windows)
    return track, "right" if score else "wrong"


def compute_score_breakdowns(
    labels: Sequence[Pair], scores: np.ndarray
) -> tuple[BarCharts, Histogram | None]:
    """Returns the mean of `scores` by the type and the first word of `labels`, and no histogram."""
    bar_charts = {}
    if question_types := _get_question_types(labels):
        bar_charts["question type"] = charts.build_mean_bars(question_types, scores)
    if first_words := [charts.get_leading_words(label.text, 1) for label in labels]:
        bar_charts["first word"] = charts.build_mean_bars(first_words, scores)
    return bar_charts, None


def format_label_statistics(labels: Sequence[Pair]) -> dict[str, str]:
    """Returns the numbers of distinct answers and of options in `labels`, by column heading."""
    raw_answers = {label.answer for label in labels}
    statistics = {"Answers": f"{len(set(map(normalize_answer, raw_answers))):,}"}
    if labels[0].options:
        mean_option_count = np.mean([len(label.canonical_options) for label in labels])
        statistics["Options per question"] = f"{mean_option_count:.1f}"
    return statistics


def compute_label_distributions(
    labels: Sequence[Pair], tokenized_texts: list[list[str]], duration_seconds: np.ndarray
) -> tuple[BarCharts, dict[str, np.ndarray]]:
    """Returns the frequencies of the answers and types of `labels`, and the answers' lengths."""
    normalize_with_cache = functools.cache(normalize_answer)
    answers = (normalize_with_cache(label.answer) for label in labels)
    bar_charts = {"Answers": charts.build_frequency_bars(answers)}
    if question_types := _get_question_types(labels):
        bar_charts["Question types"] = charts.build_frequency_bars(question_types)
    if labels[0].options:  # A model that sees the options in order could exploit a position bias.
        positions = (f"option {label.options.index(label.answer) + 1}" for label in labels)
        bar_charts["Position of the correct option"] = charts.build_frequency_bars(positions)

    answer_lengths = np.array([len(label.answer.split()) for label in labels])
    distributions = {"Answer length (words)": answer_lengths}
    if evidence_windows := [window for label in labels for window in label.evidence]:
        distributions["Evidence length (s)"] = np.diff(evidence_windows)[:, 0]
    return bar_charts, distributions


def build_audit_tracks(
    row: AuditRow, is_removed: bool, original_label: Pair | None
) -> list[TimelineTrack]:
    """Returns tracks with the answer of `row` before and after the method, and the original one."""
    tracks = [TimelineTrack("before", "given", text=row.answer or "")]
    if is_removed:
        tracks.append(TimelineTrack("after", "gone", text=row.action))
    if row.new_answer:
        tracks.append(TimelineTrack("after", "model", text=row.new_answer))
    if original_label:
        tracks.append(build_ground_truth_track(original_label, "original"))
    return tracks


def is_corrected(row: AuditRow) -> bool:
    """Returns whether the method replaced the answer of `row`."""
    return bool(row.new_answer)


def _format_answer(answer: str, evidence: Sequence[Sequence[float]]) -> str:
    """Returns `answer`, followed by the first window of `evidence` if there is one."""
    if not evidence:
        return str(answer)
    start, end, *_ = evidence[0]
    return f"{answer} ({start:.1f}–{end:.1f} s)"


def _get_question_types(labels: Sequence[Pair]) -> list[str]:
    """Returns the type of each label, or an empty list if no label has one."""
    if not any(label.type for label in labels):
        return []
    return [label.type or "none" for label in labels]
