"""Video QA as a `Task`: classification among frequent training answers, or among given options.

An open question is classified among the K most frequent training answers, as in Zeng et al. ("QA
pairs data preprocessing"). A pair with a rarer answer is not trained on, and is wrong in a test. A
multiple-choice question is classified among its own options, sorted by their texts.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from core_jax.audit import Audit
from core_jax.batch import Batch
from core_jax.data.clip_features import group_labels_by_video
from core_jax.data.preprocessing import Preprocessor
from core_jax.data.ragged import Ragged
from core_jax.dataset import Split
from core_jax.errors import UserError
from core_jax.methods.co_teaching import train_with_co_teaching
from core_jax.methods.elr import train_with_elr
from core_jax.methods.mean_teacher import train_with_mean_teacher
from core_jax.schema import Pair
from core_jax.task import Task, get_prediction
from vqa_jax.answers import (
    Answer,
    Evidence,
    is_negative_answer,
    normalize_answer,
    select_frequent_answers,
)
from vqa_jax.evidence import EVIDENCE_TARGET_KEY, GroundedOutputs, select_evidence_windows
from vqa_jax.long_video.chunk_merging import AnswerPrediction, merge_chunk_predictions
from vqa_jax.long_video.chunking import QuestionChunking
from vqa_jax.loss import compute_answer_probabilities, cross_entropy
from vqa_jax.methods.self_paced import train_self_paced
from vqa_jax.methods.sift import train_with_sift
from vqa_jax.methods.synthetic_noise import inject_answer_noise
from vqa_jax.metrics import QAEvaluator
from vqa_jax.models.attend import Attend
from vqa_jax.models.e_mn import EMN
from vqa_jax.models.e_sa import ESA
from vqa_jax.models.e_ss import ESS
from vqa_jax.models.e_vqa import EVQA
from vqa_jax.models.nearest_neighbors import Retrieval, memorize_training_pairs
from vqa_jax.models.options import MASKED_LOGIT
from vqa_jax.submissions import build_qa_submissions

MAX_RANKED_ANSWERS = 5  # The number of answers that is returned for each question.
UNKNOWN_ANSWER_ID = -1  # The class of an answer that is not in the answer vocabulary.


@dataclasses.dataclass(frozen=True)
class QA(QAEvaluator, Task):
    """The video QA task. Its fields are fitted to the training labels, and stored with the run.

    Attributes:
        answers: The answer vocabulary, in class order. It is empty for multiple-choice questions.
        predicts_evidence: Whether answers come with a window, if the model has attention. It is
            False only for a stored run that lacks the field.
        learns_evidence: Whether any training label has evidence, so that `attend` has a span head.
        chunk_seconds: The length of the chunks of a long video, or 0 to disable chunking.
        max_unchunked_seconds: A video or clip of up to this length is not divided into chunks.
        allowed_classes: If it is not empty, only these classes of `answers` are predicted.
    """

    answers: Sequence[str]
    predicts_evidence: bool = False
    learns_evidence: bool = False
    chunk_seconds: float = 0.0
    max_unchunked_seconds: float = 0.0
    allowed_classes: Sequence[int] = ()

    name = "qa"
    stored_keys: ClassVar = {
        "answers": "answers",
        "predicts_evidence": "grounds",
        "learns_evidence": "learns_evidence",
        "chunk_seconds": "chunk_seconds",
        "max_unchunked_seconds": "max_unchunked_seconds",
        "allowed_classes": "allowed_classes",
    }
    models: ClassVar = {
        "attend": Attend,
        "e_mn": EMN,
        "e_vqa": EVQA,
        "e_sa": ESA,
        "e_ss": ESS,
        "retrieval": Retrieval,
    }
    losses: ClassVar = {"cross_entropy": cross_entropy}
    methods: ClassVar = {
        "self_paced": train_self_paced,
        "sift": train_with_sift,
        "memorise": memorize_training_pairs,
        "mean_teacher": train_with_mean_teacher,
        "co_teaching": train_with_co_teaching,
        "elr": train_with_elr,
    }
    output_contract: ClassVar[str] = (
        "A QA model returns logits for each label: alone, first in a tuple, or as `prediction` in "
        "a dict. For open questions they are [labels, answers], where the model's field `answers` "
        "is filled in from the data. For multiple choice they are [labels, options], passed "
        "through vqa_jax.models.options.masked(logits, batch.options)."
    )
    spoil = staticmethod(inject_answer_noise)

    # Setup.

    @classmethod
    def fit(cls, train: Split, config: Any) -> QA:
        """Returns the task with its answer vocabulary and its chunking fitted to `train`.

        Raises:
            UserError: If `config` asks to fine-tune the model `retrieval`.
        """
        if config["init_from"] and config["model"]["name"] == "retrieval":
            raise UserError("retrieval has no weights to fine-tune: remove config.init_from")
        open_answers = (label.answer for label in train.labels if not label.options)
        chunking = QuestionChunking.fit(train) if config["visual"] else QuestionChunking()
        return cls(
            answers=select_frequent_answers(open_answers, config["answers"]),
            predicts_evidence=True,
            learns_evidence=any(map(len, _compute_relative_evidence(train))),
            chunk_seconds=chunking.chunk_seconds,
            max_unchunked_seconds=chunking.max_unchunked_seconds,
        )

    def merge_pretrained_task(self, pretrained: Task) -> Task:
        """Returns the task with the answers of `pretrained` first, so their classes do not change.

        The pretrained weights also determine whether the model has a span head.
        """
        assert isinstance(pretrained, QA)
        pretrained_answers = set(map(normalize_answer, pretrained.answers))
        new_answers = [
            answer for answer in self.answers if normalize_answer(answer) not in pretrained_answers
        ]
        return dataclasses.replace(
            self,
            answers=[*pretrained.answers, *new_answers],
            learns_evidence=pretrained.learns_evidence,
        )

    def get_model_sizes(self) -> dict[str, int]:
        """Returns the values of the model fields `answers` and `learns_evidence`."""
        return {"answers": len(self.answers), "learns_evidence": self.learns_evidence}

    @property
    def chunking(self) -> QuestionChunking:
        """The division of long videos into chunks."""
        return QuestionChunking(self.chunk_seconds, self.max_unchunked_seconds)

    # Answer ids.

    def get_candidate_answers(self, label: Pair) -> Sequence[str]:
        """Returns the texts that the answer ids of `label` index: `answers`, or its options."""
        return self.answers or label.canonical_options

    def find_option_classes(self, options: Sequence[str]) -> list[int]:
        """Returns the class of each of `options`, for a run that was trained on open questions.

        Raises:
            UserError: If an option is not in `answers`, or two options have the same class.
        """
        classes = self._find_answer_classes(options)
        if UNKNOWN_ANSWER_ID in classes:
            unknown_option = options[classes.index(UNKNOWN_ANSWER_ID)]
            raise UserError(
                f"the run was trained on open questions, and the option {unknown_option!r} is not "
                f"among its {len(self.answers):,} answers"
            )
        if len(set(classes)) < len(classes):
            raise UserError("two options are the same answer without case and stop words")
        return classes

    def _find_answer_classes(self, answers: Sequence[str]) -> list[int]:
        """Returns the class of each of `answers`, or `UNKNOWN_ANSWER_ID`."""
        classes = {normalize_answer(answer): index for index, answer in enumerate(self.answers)}
        classes_by_spelling = {
            answer: classes.get(normalize_answer(answer), UNKNOWN_ANSWER_ID)
            for answer in set(answers)
        }
        return [classes_by_spelling[answer] for answer in answers]

    def _compute_answer_ids(self, labels: Sequence[Pair]) -> Int[np.ndarray, " labels"]:
        """Returns the index of each true answer in `get_candidate_answers`, or -1."""
        if any(label.options for label in labels):
            answer_ids = [label.canonical_options.index(label.answer) for label in labels]
        else:
            answer_ids = self._find_answer_classes([label.answer for label in labels])
        return np.array(answer_ids, np.int32)

    # Training.

    def for_training(self, train: Split, rng: np.random.Generator) -> Split:
        """Returns `train` with each question on its clip, or on a chunk selected with `rng`."""
        return self.chunking.make_training_split(train, rng)

    def targets(self, split: Split) -> dict[str, Any]:
        """Returns `answer`, `weight` and any evidence for the labels of `split`.

        An answer that is not in the vocabulary has the id -1 and the weight 0.
        """
        answer_ids = self._compute_answer_ids(split.labels)
        weights = (answer_ids != UNKNOWN_ANSWER_ID).astype(np.float32)
        targets: dict[str, Any] = {"answer": answer_ids, "weight": weights}
        windows = _compute_relative_evidence(split)
        if any(map(len, windows)):
            targets[EVIDENCE_TARGET_KEY] = Ragged.from_rows(windows, np.float32, (2,))
        return targets

    # Prediction.

    def partition_split(self, split: Split) -> list[Split]:
        """Returns `split` in parts, each of which has a bounded number of chunks."""
        return self.chunking.partition_split(split)

    def for_prediction(self, split: Split, preprocessor: Preprocessor) -> Split:
        """Returns `split` with each question on its clip and, if that is long, on each chunk."""
        return self.chunking.make_prediction_split(split)

    def decode(self, outputs: Any) -> AnswerPrediction:
        """Returns the most probable answers in `outputs`, with windows in fractions of a chunk.

        Raises:
            UserError: If `outputs` has fewer logits than there are `answers`.
        """
        logits = get_prediction(outputs)
        if logits.shape[-1] < len(self.answers):
            raise UserError(
                f"the model returns {logits.shape[-1]} logits for each label, and there are "
                f"{len(self.answers)} answers. Give the model a field `answers`, which is filled "
                "in from the data."
            )
        if self.answers:
            logits = logits[..., : len(self.answers)]  # Any further logit has no answer.
        class_count = logits.shape[-1]
        if self.allowed_classes:
            is_allowed = np.isin(np.arange(len(self.answers)), self.allowed_classes)
            logits = jnp.where(is_allowed, logits, MASKED_LOGIT)
            class_count = len(self.allowed_classes)
        probabilities, classes = jax.lax.top_k(
            compute_answer_probabilities(logits), min(MAX_RANKED_ANSWERS, class_count)
        )
        windows = None
        if self.predicts_evidence and isinstance(outputs, GroundedOutputs):
            windows = select_evidence_windows(outputs, classes)
        return AnswerPrediction(probabilities, classes, windows)

    def validate_outputs(self, outputs: Any, batch: Batch) -> None:
        """Raises `ValueError` unless `outputs` has one logit for each option of `batch`, if any."""
        shape = getattr(get_prediction(outputs), "shape", None)
        if batch.options is not None and shape and shape[-1] != batch.options.mask.shape[1]:
            raise ValueError(f"the questions have {batch.options.mask.shape[1]} options")

    def ranked(self, decoded: Any, split: Split) -> list[list[Answer]]:
        """Returns each question's answers, best first, with evidence in seconds of the video.

        Args:
            decoded: The results of `decode` for all labels of `split`.
            split: The result of `for_prediction`. The rows of a question's chunks are merged.

        Raises:
            UserError: If the model did not score exactly the options of a multiple-choice question.
        """
        if not self.answers:
            self._check_ranked_options(AnswerPrediction(*decoded), split.labels)
        bounds = split.compute_label_bounds()
        predictions = _convert_windows_to_seconds(AnswerPrediction(*decoded), bounds)
        source_split, source_indices = split.origin
        durations = source_split.duration_seconds[source_split.video_index].tolist()
        rows_by_label = group_labels_by_video(source_indices)
        ranked_answers = []
        for label, duration, rows in zip(source_split.labels, durations, rows_by_label):
            if len(rows) == 1:
                prediction = predictions.take_entries(rows[0])
            else:
                prediction = self._merge_chunks(label, predictions.take_entries(rows), bounds[rows])
            ranked_answers.append(self._make_answers(label, duration, prediction))
        return ranked_answers

    def _check_ranked_options(self, predictions: AnswerPrediction, labels: Sequence[Pair]) -> None:
        """Raises `UserError` if `predictions` omits an option or gives padding a probability."""
        option_counts = np.array([len(label.options) for label in labels])
        is_option = predictions.classes < option_counts[:, None]
        has_padding = (~is_option & (predictions.probabilities > 0)).any(axis=1)
        lacks_options = is_option.sum(axis=1) < np.minimum(option_counts, MAX_RANKED_ANSWERS)
        if (is_invalid := has_padding | lacks_options).any():
            label = labels[is_invalid.argmax()]
            raise UserError(
                f"the model's logits do not match the {len(label.options)} options of question "
                f"{label.qid}.\n{self.output_contract}"
            )

    def _merge_chunks(
        self, label: Pair, predictions: AnswerPrediction, bounds: Float[np.ndarray, "rows 2"]
    ) -> AnswerPrediction:
        """Returns one prediction for `label` from those for its whole clip and its chunks."""
        texts = self.get_candidate_answers(label)
        negative_classes = [
            index
            for index in np.unique(predictions.classes)
            if index < len(texts) and is_negative_answer(texts[index])
        ]
        negative_mask = np.isin(predictions.classes, negative_classes)
        return merge_chunk_predictions(predictions, bounds, negative_mask)

    def _make_answers(
        self, label: Pair, duration: float, prediction: AnswerPrediction
    ) -> list[Answer]:
        """Returns `prediction` as texts. They have evidence only if `duration` is known."""
        texts = self.get_candidate_answers(label)
        answers = []
        for rank, index in enumerate(prediction.classes[: len(texts)]):  # Padding is ranked last.
            evidence = None
            if prediction.windows is not None and duration:
                evidence = _make_evidence(prediction.windows[rank], label, duration)
            choice = None if self.answers else label.options.index(texts[index])
            probability = round(float(prediction.probabilities[rank]), 6)
            answers.append(Answer.from_fields(texts[index], probability, choice, evidence))
        return answers

    # Output files and metrics.

    def build_prediction_record(self, label: Pair, ranked: Any) -> dict[str, Any]:
        """Returns the line of a predictions file for `label`, with the first answer of `ranked`."""
        best_answer = ranked[0]
        return super().build_prediction_record(label, best_answer[0]) | best_answer.to_record()

    def build_submissions(self, labels: Sequence[Pair], ranked: Sequence[Any]) -> dict[str, Any]:
        """Returns the first answers of `ranked` in the format of the benchmark of `labels`."""
        return build_qa_submissions(labels, [answers[0] for answers in ranked])

    def compute_score_limits(self, labels: Sequence[Pair]) -> dict[str, float]:
        """Returns `coverage`, the percentage of open `labels` whose answer is in `answers`."""
        if not self.answers:
            return {}
        is_covered = self._compute_answer_ids(labels) != UNKNOWN_ANSWER_ID
        return {"coverage": round(100 * float(is_covered.mean()), 2)}

    def build_audit_columns(self, split: Split, audit: Audit) -> list[dict[str, Any]]:
        """Returns the options, answer, clip and new answer in `audit` of each label of `split`.

        A column is present only if it applies. `new_answer` is empty if the answer is unchanged.
        """
        has_clips = any(label.clip for label in split.labels)
        rows = []
        for label in split.labels:
            row: dict[str, Any] = {}
            if not self.answers:
                row["options"] = list(label.options)
            row["answer"] = label.answer
            if has_clips:
                row["clip_start"], row["clip_end"] = label.clip or (None, None)
            rows.append(row)

        if audit.answers is not None:
            original_ids = self._compute_answer_ids(split.labels)
            for row, label, original_id, new_id in zip(
                rows, split.labels, original_ids, audit.answers
            ):
                is_changed = new_id != original_id
                row["new_answer"] = self.get_candidate_answers(label)[new_id] if is_changed else ""
        return rows


def _compute_relative_evidence(split: Split) -> list[Any]:
    """Returns each label's true windows in fractions of its chunk, if the duration is known."""
    windows: list[Any] = []
    for label, (start, end) in zip(split.labels, split.compute_label_bounds()):
        if label.evidence and end:
            windows.append(np.clip(np.subtract(label.evidence, start) / (end - start), 0, 1))
        else:
            windows.append(())
    return windows


def _convert_windows_to_seconds(
    predictions: AnswerPrediction, bounds: Float[np.ndarray, "rows 2"]
) -> AnswerPrediction:
    """Returns `predictions` with windows converted from fractions of `bounds` to seconds."""
    if predictions.windows is None:
        return predictions
    windows = predictions.windows.astype(float)
    windows[..., :2] = bounds[:, :1, None] + windows[..., :2] * np.diff(bounds)[:, None]
    return predictions._replace(windows=windows)


def _make_evidence(window: Float[np.ndarray, "3"], label: Pair, duration: float) -> Evidence:
    """Returns `window` rounded to milliseconds, and clamped to the label's clip and video."""
    clip_start, clip_end = label.clip or (0.0, duration)

    def clamp_time(seconds: float) -> float:
        return min(max(round(seconds, 3), clip_start), clip_end, duration)

    start, end, expected_iou = window.tolist()
    return Evidence(clamp_time(start), clamp_time(end), round(expected_iou, 4))
