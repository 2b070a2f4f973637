"""Compares a run's predictions with the ground truth, and lists them lowest score first."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from core_jax.errors import UserError
from core_jax.schema import Label, WindowSeconds
from vidsift.report.charts import TimelineTrack, compute_moment_lengths
from vidsift.runs.directory import RunDirectory
from vidsift.runs.outputs import open_run_dataset, read_predictions
from vidsift.task_registry import TASK_REGISTRY, get_report_module


@dataclass(frozen=True)
class ScoredPrediction:
    """One label with the run's prediction for it.

    Attributes:
        qid: The label's ID.
        video: The video's ID.
        duration: The video's duration in seconds, or 0 if the dataset does not record it.
        text: The query or question.
        type: The question's type, or else the label's `type` or `domain` column, or else "".
        score: In percent: the IoU, the average precision, or 0 or 100 for an answer.
        grade: The score as text, such as "IoU 0.42", "wrong" or "missing".
        tracks: The ground truth and the prediction, as rows of a timeline.
        clip: The (start, end) in seconds to which a question is restricted, if any.
    """

    qid: str
    video: str
    duration: float
    text: str
    type: str
    score: float
    grade: str
    tracks: tuple[TimelineTrack, TimelineTrack]
    clip: WindowSeconds | None


@dataclass(frozen=True)
class PredictionPage:
    """The result of `Mistakes.select`.

    Attributes:
        total_count: The number of labels that match the filters, over all pages.
        missing_count: How many of them have no prediction because `vidsift prepare` rejected them.
            Each scores 0.
        mean_score: The primary metric over all matching labels, or None if there are none.
        predictions: The requested page, lowest score first.
    """

    total_count: int
    missing_count: int
    mean_score: float | None
    predictions: list[ScoredPrediction]


class Mistakes:
    """The predictions of one run on one split, each with its score.

    Args:
        run: The directory of a finished run.
        split: The name of a split on which the run was scored.

    Attributes:
        primary_metric: The name of the metric that the scores are of.
        label_type_counts: The number of labels of each type, most frequent first.
        length_unit: The unit of a label's length. It is "seconds" (of the moment) if every label
            has a window, and "words" (of the text) otherwise.

    Raises:
        UserError: If the run has a custom task, or its dataset is missing or has changed.
    """

    def __init__(self, run: str | Path, split: str) -> None:
        run_directory = RunDirectory(run)
        task_name = run_directory.read_manifest().config["task"]
        if task_name not in TASK_REGISTRY:
            raise UserError(
                f"{run} has a custom task, whose predictions cannot be displayed. Its scores are "
                f"in {run_directory.get_scores_path(split)}."
            )
        dataset_split = open_run_dataset(run_directory).split(split)
        labels = dataset_split.scored_labels
        self._labels = labels
        durations = dataset_split.duration_seconds.tolist()
        self._duration_by_video = dict(zip(dataset_split.video_ids, durations))
        self._report_module = get_report_module(task_name, labels)

        evaluator = TASK_REGISTRY[task_name].evaluator_class.select_evaluator(labels)
        self.primary_metric = evaluator.headline
        self._predictions = read_predictions(run_directory, dataset_split, evaluator)
        self._scores, self._group_masks = evaluator.compute_grouped_scores(
            self.primary_metric, labels, self._predictions
        )
        self._missing_mask = np.array([label.qid not in self._predictions for label in labels])

        self._search_texts = [self._build_search_text(label) for label in labels]
        self._label_types = np.array([_get_label_type(label) for label in labels], object)
        self.label_type_counts = dict(Counter(filter(None, self._label_types)).most_common())
        if all(getattr(label, "windows", ()) for label in labels):
            self.length_unit = "seconds"
            self._lengths = compute_moment_lengths(labels)
        else:
            self.length_unit = "words"
            self._lengths = np.array([len(label.text.split()) for label in labels])

    def select(
        self,
        text: str = "",
        type: str = "",
        shortest: float = 0,
        longest: float = np.inf,
        start: int = 0,
        count: int = 20,
    ) -> PredictionPage:
        """Returns a page of the predictions that match all filters, lowest score first.

        Args:
            text: Words that must all occur, in any case, in the label's text, its video's ID, or
                the true or predicted answer.
            type: The required label type, or "" for any.
            shortest: The minimum length of a label, in `length_unit`.
            longest: The maximum length of a label, in `length_unit`.
            start: The index of the page's first prediction among the matches.
            count: The maximum number of predictions on the page.
        """
        match_mask = (shortest <= self._lengths) & (self._lengths <= longest)
        if type:
            match_mask &= self._label_types == type
        if words := text.casefold().split():
            match_mask &= [
                all(word in search_text for word in words) for search_text in self._search_texts
            ]
        match_indices = np.flatnonzero(match_mask)
        sorted_indices = match_indices[np.argsort(self._scores[match_indices], kind="stable")]
        page_indices = sorted_indices[start : start + count]
        # The metric is the mean over groups of labels of each group's mean score.
        group_masks = self._group_masks & match_mask
        group_means = [self._scores[mask].mean() for mask in group_masks if mask.any()]
        return PredictionPage(
            total_count=len(match_indices),
            missing_count=int(self._missing_mask[match_indices].sum()),
            mean_score=float(np.mean(group_means)) if group_means else None,
            predictions=[self._build_prediction(index) for index in page_indices],
        )

    def _build_prediction(self, index: int) -> ScoredPrediction:
        label = self._labels[index]
        score = float(self._scores[index])
        true_track = self._report_module.build_ground_truth_track(label, "true")
        prediction = self._predictions.get(label.qid)
        if prediction is None:
            message = "none: vidsift prepare rejected this label"
            predicted_track = TimelineTrack("predicted", "gone", text=message)
            grade = "missing"
        else:
            predicted_track, grade = self._report_module.build_prediction_track(prediction, score)
        return ScoredPrediction(
            qid=str(label.qid),
            video=label.video,
            duration=self._duration_by_video.get(label.video, 0.0),
            text=label.text,
            type=self._label_types[index],
            score=score,
            grade=grade,
            tracks=(
                _move_evidence_to_windows(true_track, label.ground_truth, label),
                _move_evidence_to_windows(predicted_track, prediction, prediction),
            ),
            clip=getattr(label, "clip", None),
        )

    def _build_search_text(self, label: Label) -> str:
        """Returns the case-folded text in which `select` looks for words."""
        targets = (label.ground_truth, self._predictions.get(label.qid))
        answers = [target for target in targets if isinstance(target, str)]
        return " ".join([label.text, label.video, *answers]).casefold()


def _get_label_type(label: Label) -> str:
    """Returns the question's type, or else the label's `type` or `domain` column, or else ""."""
    candidates = (getattr(label, "type", ""), label.fields.get("type"), label.fields.get("domain"))
    return str(next(filter(None, candidates), ""))


def _move_evidence_to_windows(
    track: TimelineTrack, answer: object, evidence_source: object
) -> TimelineTrack:
    """Returns `track` with `answer` as its text and the source's evidence, if any, as its windows.

    A report appends the evidence to the answer's text, but the app needs windows that it can play.
    """
    windows = [(window[0], window[1]) for window in getattr(evidence_source, "evidence", ())]
    return track._replace(text=str(answer), windows=windows) if windows else track
