"""Reads a reviewer's verdicts from an `audit.csv`, and applies them to the training labels.

A verdict is `correct`, `irrelevant` (the label is removed) or `corrected` (the `corrected_` columns
have new values). A review file may have been sorted, cut or reformatted by a spreadsheet.
"""

import dataclasses
import logging
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from etils import epath

from core_jax.errors import UserError
from core_jax.io import files, video_ids
from core_jax.io.option_parsing import find_option_by_text_or_letter
from core_jax.io.records import InvalidFieldError, Record, normalize_qid, parse_records
from core_jax.schema import Label, Moment, Pair, Qid, VerdictsByQid

IRRELEVANT_VERDICT = "irrelevant"  # It is also the audit action of a label that it removed.
VALID_VERDICTS = ("correct", IRRELEVANT_VERDICT, "corrected")
CORRECTED_TIME_COLUMNS = ("corrected_start", "corrected_end")

logger = logging.getLogger(__name__)


def apply_review(
    labels: Sequence[Label],
    path: epath.PathLike,
    earlier_verdicts: VerdictsByQid,
    legacy_qids: Mapping[str, Qid] | None = None,
) -> tuple[list[Label], VerdictsByQid]:
    """Applies the verdicts in a review file to `labels`.

    Args:
        labels: The training labels.
        path: The review file.
        earlier_verdicts: The verdicts that were already applied to `labels`. An audit repeats them.
        legacy_qids: The current qid for each row index that an audit of version 0.4 used as a qid.

    Returns:
        The corrected labels without the irrelevant ones, and all verdicts so far.

    Raises:
        UserError: If a row has an invalid verdict or correction, or matches none of `labels`.
    """
    labels_by_qid = {str(label.qid): label for label in labels}
    exact_qids = {normalize_qid(qid): qid for qid in (*earlier_verdicts, *labels_by_qid)}
    verdicts = dict(earlier_verdicts)
    verdict_counts = Counter[str]()

    def get_earlier_cells(qid: str) -> dict[str, str]:
        label = labels_by_qid[qid]
        return earlier_verdicts.get(qid) or {"video": label.video, label.TEXT_COLUMN: label.text}

    def matches_label(row: Record, qid: str) -> bool:
        if qid not in labels_by_qid:
            return False
        label = labels_by_qid[qid]
        return is_row_for_label(row, label, get_earlier_cells(qid)[label.TEXT_COLUMN])

    for row_qid, cells, row in iterate_verdict_rows(path, type(labels[0])):
        qid = exact_qids.get(row_qid, row_qid)
        if legacy_qids and row_qid in legacy_qids and not matches_label(row, qid):
            qid = str(legacy_qids[row_qid])
        verdict = cells["verdict"]
        verdict_counts[verdict] += 1
        try:
            if earlier_verdicts.get(qid, {}).get("verdict") == IRRELEVANT_VERDICT:
                if verdict == IRRELEVANT_VERDICT:
                    continue
                raise InvalidFieldError(
                    f"qid {qid} was removed as irrelevant by an earlier review. To restore it, run "
                    f"`vidsift prepare` again with only --review={path}."
                )
            label = labels_by_qid.get(qid)
            if label is None:
                raise InvalidFieldError(f"there is no usable label with qid {row_qid!r}")
            if not matches_label(row, qid):
                raise InvalidFieldError(
                    f"qid {qid} is {label.text!r} of video {label.video}. Use the annotation file "
                    "that the run was trained on, and put new text in the corrected_ columns."
                )
            verdicts[qid] = _merge_cells(get_earlier_cells(qid), cells)
            if verdict == "corrected":
                labels_by_qid[qid] = _correct_label(label, row)
            elif verdict == IRRELEVANT_VERDICT:
                del labels_by_qid[qid]
        except InvalidFieldError as error:
            raise UserError(f"{row.source_location}: {error}") from None
    summary = ", ".join(f"{verdict_counts[verdict]:,} {verdict}" for verdict in VALID_VERDICTS)
    logger.info("%s: %s", path, summary)
    return list(labels_by_qid.values()), verdicts


def is_reviewer_column(column: str) -> bool:
    """Returns whether `column` of an audit is one that a reviewer fills in."""
    return column == "verdict" or column.startswith("corrected_")


def read_reviewer_cells(
    path: epath.PathLike, label_type: type[Label], earlier_verdicts: VerdictsByQid
) -> VerdictsByQid:
    """Returns the verdict and corrections of each reviewed label, by qid.

    The result does not depend on the order of the rows or on their formatting.

    Args:
        path: The review file.
        label_type: `Moment` or `Pair`.
        earlier_verdicts: The verdicts that those in `path` are merged into.
    """
    verdicts = dict(earlier_verdicts)
    for qid, cells, _ in iterate_verdict_rows(path, label_type):
        verdicts[qid] = _merge_cells(earlier_verdicts.get(qid, {}), cells)
    return {
        qid: {column: cell for column, cell in cells.items() if is_reviewer_column(column)}
        for qid, cells in verdicts.items()
    }


def iterate_verdict_rows(
    path: epath.PathLike, label_type: type[Label], text: str | None = None
) -> Iterator[tuple[str, dict[str, str], Record]]:
    """Yields each row of a review file that has a verdict.

    Args:
        path: The review file.
        label_type: `Moment` or `Pair`.
        text: The content of the file, if the caller has read it already.

    Yields:
        The normalized qid, the verdict and the non-empty corrections by column, and the whole row.

    Raises:
        UserError: If a verdict is invalid or contradicts the corrections, or a qid has two.
    """
    if text is None:
        text = files.read_text(path)
    required_columns = dict.fromkeys(("qid", "verdict"), ())
    optional_names = ("video", label_type.TEXT_COLUMN, *label_type.CORRECTION_COLUMNS)
    seen_qids = set()
    for row in parse_records(text, path, required_columns, dict.fromkeys(optional_names, ())):
        try:
            corrections = _parse_corrections(row, label_type)
            verdict = _parse_verdict(row, list(corrections), label_type)
            if not verdict:
                continue
            qid = row.get_qid()
            if qid in seen_qids:
                raise InvalidFieldError(f"a second verdict on qid {qid}")
        except InvalidFieldError as error:
            raise UserError(f"{row.source_location}: {error}") from None
        seen_qids.add(qid)
        yield qid, {"verdict": verdict, **corrections}, row


def is_row_for_label(row: Record, label: Label, original_text: str) -> bool:
    """Returns whether the video and the text in `row`, where present, are those of `label`.

    A qid alone is not reliable: one that is a row index shifts when the annotation file changes.

    Args:
        row: A row of a review file.
        label: The label that has the row's qid.
        original_text: The text of `label` before any correction, which also matches.
    """
    video_id = row.get_id("video")
    text = row.get_text(label.TEXT_COLUMN).casefold()
    is_same_video = not video_id or video_ids.is_same_video(video_id, label.video)
    return is_same_video and text in ("", label.text.casefold(), original_text.casefold())


def _merge_cells(earlier_cells: dict[str, str], cells: dict[str, str]) -> dict[str, str]:
    """Returns `earlier_cells` updated by `cells`. `correct` confirms an earlier correction."""
    if earlier_cells.get("verdict") == "corrected" and cells["verdict"] == "correct":
        return earlier_cells
    return earlier_cells | cells


def _parse_corrections(row: Record, label_type: type[Label]) -> dict[str, str]:
    """Returns the non-empty `corrected_` cells of `row`, with times converted to seconds."""
    corrections = {}
    for column in label_type.CORRECTION_COLUMNS:
        text = row.get_text(column)
        if text and column in CORRECTED_TIME_COLUMNS:
            corrections[column] = repr(row.parse_seconds(row[column]))
        elif text:
            corrections[column] = text
    return corrections


def _parse_verdict(row: Record, corrected_columns: list[str], label_type: type[Label]) -> str:
    """Returns the verdict of `row`, or "". Corrections without a verdict imply `corrected`."""
    verdict = unicodedata.normalize("NFKC", row.get_text("verdict")).casefold().rstrip(".")
    if not verdict:
        return "corrected" if corrected_columns else ""
    if verdict not in VALID_VERDICTS:
        raise InvalidFieldError(f"the verdict {verdict!r} is none of {', '.join(VALID_VERDICTS)}")
    if verdict == "corrected" and not corrected_columns:
        raise InvalidFieldError(
            f"marked corrected, with nothing in {' or '.join(label_type.CORRECTION_COLUMNS)}"
        )
    if verdict == "correct" and corrected_columns:
        raise InvalidFieldError(
            f"marked correct, but {corrected_columns[0]} is filled in. Did you mean corrected?"
        )
    return verdict


def _correct_label(label: Label, row: Record) -> Label:
    """Returns `label` with the corrections in `row`."""
    text = row.get_text(f"corrected_{label.TEXT_COLUMN}") or label.text
    if isinstance(label, Pair):
        return _correct_pair(label, text, row)
    assert isinstance(label, Moment)
    return _correct_moment(label, text, row)


def _correct_pair(label: Pair, text: str, row: Record) -> Pair:
    answer = row.get_text("corrected_answer") or label.answer
    if label.options:
        option_index = find_option_by_text_or_letter(answer, label.options)
        if option_index is None:
            raise InvalidFieldError(
                f"corrected_answer must be an option's text or letter: {answer!r}"
            )
        answer = label.options[option_index]
    # The evidence windows support the original answer, and may not support another.
    evidence = label.evidence if answer == label.answer else ()
    return dataclasses.replace(label, text=text, answer=answer, evidence=evidence)


def _correct_moment(label: Moment, text: str, row: Record) -> Moment:
    if not label.windows:
        if any(row[column] is not None for column in CORRECTED_TIME_COLUMNS):
            raise InvalidFieldError("the label has saliency alone, so no times to correct")
        return dataclasses.replace(label, text=text)
    # An audit shows only a label's first window, so the correction applies to that one.
    start, end = (
        original_seconds if row[column] is None else row[column]
        for column, original_seconds in zip(CORRECTED_TIME_COLUMNS, label.windows[0])
    )
    windows = (row.parse_window(start, end), *label.windows[1:])
    return dataclasses.replace(label, text=text, windows=windows)
