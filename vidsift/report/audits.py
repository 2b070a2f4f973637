"""Builds the section of a run's report that shows the audit of its training labels."""

import itertools
from typing import Any

import numpy as np

from core_jax.dataset import Split
from vidsift.report import charts
from vidsift.report.charts import ReportExample
from vidsift.runs.audit_reader import REMOVAL_ACTIONS, AuditSummary

MAX_AUDIT_EXAMPLES = 4


def build_audit_context(
    audit: AuditSummary, train_split: Split | None, report_module: Any
) -> dict[str, Any]:
    """Returns the template context of an audit: examples, action counts and a score histogram.

    Args:
        audit: The run's audit.
        train_split: The dataset's training split, or None if it is unavailable. It provides the
            videos' durations and, for a run with synthetic noise, the original labels.
        report_module: The task's report module, or None for a custom task, whose examples then
            show only their text.
    """
    duration_by_video = {}
    original_labels = {}
    if train_split:
        duration_by_video = dict(zip(train_split.video_ids, train_split.duration_seconds.tolist()))
        if audit.mismatch_mask is not None:
            original_labels = {str(label.qid): label for label in train_split.labels}

    def build_example(index: int) -> ReportExample:
        row = audit.rows[index]
        tracks = []
        if report_module:
            is_removed = row.action in REMOVAL_ACTIONS
            tracks = report_module.build_audit_tracks(row, is_removed, original_labels.get(row.qid))
        last_end = max((end for track in tracks for _, end in track.windows), default=0)
        duration_seconds = duration_by_video.get(row.video) or last_end
        tags = _build_tags(audit, index)
        return ReportExample(row.video, row.text, duration_seconds, tracks, tags)

    def is_corrected(index: int) -> bool:
        row = audit.rows[index]
        if report_module is None or row.action in (*REMOVAL_ACTIONS, "kept"):
            return False
        return report_module.is_corrected(row)

    ranked_indices = np.argsort(-audit.noise_scores, kind="stable").tolist()
    noisiest_indices = ranked_indices[:MAX_AUDIT_EXAMPLES]
    corrected_indices = itertools.islice(
        filter(is_corrected, ranked_indices[MAX_AUDIT_EXAMPLES:]), MAX_AUDIT_EXAMPLES
    )
    return {
        "label_count": len(audit.rows),
        "auroc": audit.auroc,
        "has_mismatch_mask": audit.mismatch_mask is not None,
        "action_bars": charts.build_frequency_bars(row.action for row in audit.rows),
        "noise_score_histogram": charts.build_histogram(audit.noise_scores, audit.mismatch_mask),
        "noisiest_examples": [build_example(index) for index in noisiest_indices],
        "corrected_examples": [build_example(index) for index in corrected_indices],
    }


def _build_tags(audit: AuditSummary, index: int) -> list[tuple[str, str]]:
    """Returns the tags of row `index`: its action, its true state if known, and its noise score."""
    action = audit.rows[index].action
    tags = [(action, "bad" if action in REMOVAL_ACTIONS else "note")]
    if audit.mismatch_mask is not None:
        state = "mismatched" if audit.mismatch_mask[index] else "matched"
        tags.append((f"known to be {state}", "plain"))
    tags.append((f"suspicion {audit.noise_scores[index]:.3g}", "plain"))
    return tags
