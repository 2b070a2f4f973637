"""Decides whether the `start` and `end` of a question are its clip or its evidence.

A clip is the only part of the video that the model sees. Evidence is the part that shows the
answer, which the model must find in the whole video.
"""

from collections import defaultdict
from collections.abc import Sequence

from core_jax.io.records import Record, RecordFile
from data_prep.annotations.column_aliases import END_ALIASES, START_ALIASES, is_label_page_header
from data_prep.annotations.columns import ColumnMap
from data_prep.annotations.evidence import EVIDENCE_ROLES, EVIDENCE_WINDOW_ROLES
from data_prep.annotations.windows import WindowRoles

CLIP_WINDOW_ROLES = WindowRoles("clip", "clip_start", "clip_end")
QUESTION_TIME_ROLES = {
    **EVIDENCE_ROLES,
    "clip_start": ("clip_start", "clip_start_time", "clip_start_sec"),
    "clip_end": ("clip_end", "clip_end_time", "clip_end_sec"),
    # `assign_time_roles` turns these two into the evidence or the clip.
    "start": ("start", *START_ALIASES),
    "end": ("end", *END_ALIASES),
}
# The times are clips if more than this fraction of questions cannot be answered without them.
MIN_TIME_DEPENDENT_FRACTION = 0.25


def assign_time_roles(
    file: RecordFile,
    columns: ColumnMap,
    records: Sequence[Record],
    all_options: Sequence[tuple[str, ...]],
    answers: Sequence[str],
) -> tuple[ColumnMap, str]:
    """Renames the roles `start` and `end` to those of the clip or the evidence, or drops them.

    Args:
        file: The raw rows of a question file.
        columns: Its roles.
        records: Its rows, with the fields `video`, `question`, `options` and `start`.
        all_options: Each row's options, or ().
        answers: Each row's answer as the file spells it, or "".

    Returns:
        The new roles, and a note for the log on how the times are read.

    Raises:
        UserError: If the clip or the evidence has only one of a start and an end column.
    """
    if "evidence_windows" in columns and "start" in columns:
        has_windows = any(file.get_values(columns.get_column_name("evidence_windows")))
        if not has_windows or "start" in columns.explicit_roles:
            columns = columns.drop_roles(["evidence_windows"])
    has_clip = any(role in columns for role in CLIP_WINDOW_ROLES)
    has_evidence = any(role in columns for role in EVIDENCE_ROLES)
    if has_evidence or "start" not in columns or "end" not in columns:
        for roles in (CLIP_WINDOW_ROLES, EVIDENCE_WINDOW_ROLES):
            if roles.start in columns or roles.end in columns:
                columns.require_roles(QUESTION_TIME_ROLES, roles.start, roles.end)
        note = "times in seconds" if has_clip or has_evidence else ""
        return columns.drop_roles(["start", "end"]), note

    if not has_clip and _are_clip_bounds(columns, records, all_options, answers):
        roles = CLIP_WINDOW_ROLES
        description = "the clip that the model sees"
        alternative = "evidence"
    else:
        roles = EVIDENCE_WINDOW_ROLES
        description = "evidence in the whole video"
        alternative = "clip"
    start = columns.get_column_name("start")
    end = columns.get_column_name("end")
    note = (
        f"{start} and {end} are {description}, in seconds (for the {alternative}: "
        f"--column {alternative}_start={start} --column {alternative}_end={end})"
    )
    return columns.rename_roles({"start": roles.start, "end": roles.end}), note


def _are_clip_bounds(
    columns: ColumnMap,
    records: Sequence[Record],
    all_options: Sequence[tuple[str, ...]],
    answers: Sequence[str],
) -> bool:
    """Returns True for the layouts of MVBench and STAR, and if the answers depend on the times."""
    if is_label_page_header(columns.column_names):
        return False
    if "options" in columns:
        is_mvbench = columns.get_column_name("options") == "candidates"
        is_star = any("choice_id" in str(record["options"]) for record in records)
        if is_mvbench or is_star:
            return True

    # A question depends on its times if it recurs in a video with other starts and other answers.
    variants_by_question = defaultdict(set)
    for record, options, answer in zip(records, all_options, answers):
        if record["start"] is not None:
            key = (record.get_optional_id("video"), record.get_optional_text("question"), options)
            variants_by_question[key].add((answer, str(record["start"])))
    dependent_count = 0
    total_count = 0
    for variants in variants_by_question.values():
        variant_answers, variant_starts = zip(*variants)
        if len(set(variant_answers)) > 1 and len(set(variant_starts)) > 1:
            dependent_count += len(variants)
        total_count += len(variants)
    return dependent_count > MIN_TIME_DEPENDENT_FRACTION * total_count
