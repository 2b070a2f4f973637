"""The label types, and the metadata that records how a dataset's features were computed.

These classes are stored in datasets and runs. Their key maps fix the stored keys, which are also
hashed into the dataset fingerprint. This module does not import JAX.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from core_jax.errors import UserError
from core_jax.io.key_map import KeyMap

FORMAT_VERSION = 4
# The `text_encoder` of a dataset without text vectors. Models learn their own word embeddings.
LEARNED_WORDS_ENCODER = "words"
# The `text_encoder` of a dataset whose text vectors the user supplied without naming the encoder.
PRECOMPUTED_TEXT_ENCODER = "files"
# The name of a dataset's only feature stream, unless the user names it.
DEFAULT_STREAM_NAME = "video"
# The key in `Moment.fields` of each rater's saliency score for each clip.
SALIENCY_FIELD = "saliency_scores"
# The duration of a rated clip in QVHighlights. It applies unless the annotation file states one.
DEFAULT_RATED_CLIP_SECONDS = 2.0

Qid = int | str  # The id of a query or question, unique within its split.
WindowSeconds = tuple[float, float]  # (start, end) in seconds.
# The cells of each audit row that has a reviewer's verdict, by `str(qid)`.
VerdictsByQid = dict[str, dict[str, str]]


@dataclass(frozen=True, slots=True)
class Label:
    """The base class of an annotation: a text about one video.

    Attributes:
        qid: The id of the label, unique within its split.
        video: The id of the video.
        text: The query or question.
        fields: The other columns of the annotation file, by name.
        TEXT_COLUMN: The name of the column that holds `text` in output files.
        CORRECTION_COLUMNS: The audit columns in which a reviewer can correct the label.
    """

    qid: Qid
    video: str
    text: str
    fields: Mapping[str, Any] = field(default_factory=dict, kw_only=True, compare=False)

    TEXT_COLUMN: ClassVar[str] = "text"
    CORRECTION_COLUMNS: ClassVar[tuple[str, ...]] = ()

    @property
    def canonical_options(self) -> tuple[str, ...]:
        """The distinct answer options in sorted order, as a model gets them. It may be empty."""
        return ()

    @property
    def ground_truth(self) -> Any:
        """The expected prediction. It is empty in a split without ground truth."""
        return None

    def clip_to_duration(self, seconds: float | None) -> Label | None:
        """Returns the label limited to a video of `seconds`, or None if it lies after the end."""
        return self

    def to_json(self) -> dict[str, Any]:
        """Returns every field under its stored key. `parse_label` is the inverse."""
        raise NotImplementedError(f"{type(self).__name__} has no stored format")


@dataclass(frozen=True, slots=True)
class Moment(Label):
    """A moment retrieval label: a query and every window of the video that it describes.

    Attributes:
        windows: The (start, end) of each occurrence, in seconds. It may be empty if `fields` has
            clip ratings under `SALIENCY_FIELD`.
    """

    windows: tuple[WindowSeconds, ...] = ()

    TEXT_COLUMN = "query"
    CORRECTION_COLUMNS = ("corrected_query", "corrected_start", "corrected_end")

    @property
    def ground_truth(self) -> Any:
        """The windows or, if there are none, the clip ratings."""
        return self.windows or self.fields.get(SALIENCY_FIELD, ())

    def clip_to_duration(self, seconds: float | None) -> Moment | None:
        """Returns the moment with its windows truncated at `seconds`, or None if none is left."""
        if not (seconds and self.windows):
            return self
        windows = tuple(
            (start, min(end, seconds)) for start, end in self.windows if start < seconds
        )
        return replace(self, windows=windows) if windows else None

    def to_json(self) -> dict[str, Any]:
        """Returns every field under its stored key."""
        return MOMENT_KEYS.to_dict(self)


@dataclass(frozen=True, slots=True)
class Pair(Label):
    """A video QA label: a question and its answer.

    Attributes:
        answer: The answer as the annotation file spells it, or the text of the correct option.
        type: The question type, by which metrics are broken down.
        options: The answer options in file order, including empty and repeated ones.
        evidence: The windows of the video that show the answer, in seconds.
        source_qid: The annotation file's question id, which may be unique only within a video.
        clip: The only window of the video that the model gets, or None for the whole video.
    """

    answer: str = ""
    type: str = ""
    options: tuple[str, ...] = ()
    evidence: tuple[WindowSeconds, ...] = ()
    source_qid: str = field(default="", compare=False)
    clip: WindowSeconds | None = None

    TEXT_COLUMN = "question"
    CORRECTION_COLUMNS = ("corrected_question", "corrected_answer")

    @property
    def ground_truth(self) -> str:
        """The answer."""
        return self.answer

    @property
    def canonical_options(self) -> tuple[str, ...]:
        """The distinct, non-empty options in sorted order."""
        return canonicalize_options(self.options)

    @property
    def submission_key(self) -> str:
        """The key of the question in NExT-QA's prediction files."""
        return f"{self.video}_{self.source_qid or self.qid}"

    def clip_to_duration(self, seconds: float | None) -> Pair | None:
        """Returns the pair in a video of `seconds`, or None if its clip starts after the end.

        The clip is truncated at the end of the video. Evidence that starts after the end is
        removed. Evidence that only ends after it is unchanged, as in NExT-GQA's scorer.
        """
        if not seconds:
            return self
        if self.clip and self.clip[0] >= seconds:
            return None
        clip = (self.clip[0], min(self.clip[1], seconds)) if self.clip else None
        evidence = tuple(window for window in self.evidence if window[0] < seconds)
        return replace(self, clip=clip, evidence=evidence)

    def to_json(self) -> dict[str, Any]:
        """Returns every field under its stored key."""
        return PAIR_KEYS.to_dict(self)


_LABEL_KEYS = {"qid": "qid", "video": "video", "text": "text", "fields": "fields"}
MOMENT_KEYS = KeyMap(Moment, **_LABEL_KEYS, windows="windows")
PAIR_KEYS = KeyMap(
    Pair,
    **_LABEL_KEYS,
    answer="answer",
    type="type",
    options="options",
    evidence="evidence",
    source_qid="own_qid",
    clip="clip",
)


def parse_label(stored: Mapping[str, Any]) -> Label:
    """Returns the `Moment` or `Pair` whose JSON form is `stored`, with its lists as tuples."""
    if "windows" in stored:
        return MOMENT_KEYS.from_dict({**stored, "windows": tuple(map(tuple, stored["windows"]))})
    tuples = {
        "options": tuple(stored.get("options", ())),
        "evidence": tuple(map(tuple, stored.get("evidence", ()))),
        "clip": tuple(stored["clip"]) if stored.get("clip") else None,
    }
    return PAIR_KEYS.from_dict({**stored, **tuples})


def canonicalize_options(options: Iterable[str]) -> tuple[str, ...]:
    """Returns the distinct, non-empty `options`, sorted so that their order affects no result."""
    return tuple(sorted(set(options) - {""}))


class AnswerWithEvidence(str):
    """A predicted answer string that also carries its evidence.

    Attributes:
        evidence: The predicted windows that show the answer, best first.
    """

    evidence: Sequence[Sequence[float]]

    def __new__(cls, text: str, evidence: Iterable[Sequence[float]] = ()) -> AnswerWithEvidence:
        answer = super().__new__(cls, text)
        answer.evidence = tuple(evidence)
        return answer


@dataclass(frozen=True)
class StreamMetadata:
    """Describes one feature stream that every video has, such as frame or audio features.

    Attributes:
        name: The name of the stream.
        width: The number of feature columns.
        encoder: The name of the encoder, or None if the user did not name it.
        fps: Feature rows per second, or None if each video's rows are evenly spaced at any rate.
        weights_digest: A hash of the encoder's weights, if `encoder` does not identify them.
        unit_length: True if the rows are L2-normalized, and False if they are stored unchanged.
    """

    name: str
    width: int
    encoder: str | None = None
    fps: float | None = None
    weights_digest: str | None = None
    unit_length: bool = True


@dataclass(frozen=True)
class DatasetMetadata:
    """Describes how a dataset's features were computed.

    A run stores a copy, and rejects inputs that were computed differently.

    Attributes:
        task: The `vidsift prepare` task, such as "moments" or "qa".
        streams: The video feature streams, in the order in which they are concatenated.
        text_encoder: The name of the text encoder.
        text_width: The width of a sentence embedding, or 0 for `LEARNED_WORDS_ENCODER`.
        token_width: The width of a token embedding, or 0 if none are stored.
        lower_case: Whether texts were lowercased for an encoder that does not do so itself.
        format_version: The version of the dataset format.
        differs_from_legacy: Whether an encoder's directory has settings that formats 1 to 3
            ignored or interpreted differently.
    """

    task: str
    streams: tuple[StreamMetadata, ...]
    text_encoder: str
    text_width: int
    token_width: int = 0
    lower_case: bool = False
    format_version: int = FORMAT_VERSION
    differs_from_legacy: bool = False

    @property
    def video_width(self) -> int:
        """The total number of feature columns of all streams."""
        return sum(stream.width for stream in self.streams)

    @property
    def stream_column_ranges(self) -> dict[str, tuple[int, int]]:
        """The (start, stop) columns of each stream in the concatenated features, by name."""
        offsets = itertools.accumulate((stream.width for stream in self.streams), initial=0)
        names = [stream.name for stream in self.streams]
        return dict(zip(names, itertools.pairwise(offsets)))

    @property
    def aligned_columns(self) -> slice | None:
        """The columns of the first stream that shares the text embedding space, if any does."""
        names = [stream.name for stream in self.streams if stream.encoder == self.text_encoder]
        return slice(*self.stream_column_ranges[names[0]]) if names else None

    def to_json(self) -> dict[str, Any]:
        """Returns the stored form, which `data.migrations.parse_dataset_metadata` reads."""
        streams = [STREAM_METADATA_KEYS.to_dict(stream) for stream in self.streams]
        return DATASET_METADATA_KEYS.to_dict(self) | {"streams": streams}


STREAM_METADATA_KEYS = KeyMap(
    StreamMetadata,
    name="name",
    width="width",
    encoder="encoder",
    fps="fps",
    weights_digest="weights",
    unit_length="unit_length",
)
DATASET_METADATA_KEYS = KeyMap(
    DatasetMetadata,
    task="task",
    streams="streams",
    text_encoder="text_encoder",
    text_width="text_width",
    token_width="token_width",
    lower_case="lower_case",
    format_version="format_version",
    differs_from_legacy="differs_from_legacy",
)


def require_same_inputs(
    run_metadata: DatasetMetadata,
    dataset_metadata: DatasetMetadata,
    error_prefix: str,
    recovery_hint: str = "Prepare both in the same way",
) -> None:
    """Checks that a dataset's features were computed like those that a run was trained on.

    Args:
        run_metadata: The metadata of the run's training dataset.
        dataset_metadata: The metadata of the dataset to check.
        error_prefix: The start of the error message, which names the operation.
        recovery_hint: The last sentence of the error message, without its period.

    Raises:
        UserError: Names the first setting that differs, with both values.
    """
    dataset_settings = _describe_feature_settings(dataset_metadata)
    for name, run_value in _describe_feature_settings(run_metadata).items():
        dataset_value = dataset_settings.get(name)
        if run_value != dataset_value:
            raise UserError(
                f"{error_prefix}: the run's {name} is {run_value or 'not stated'}, and the "
                f"dataset's is {dataset_value or 'not stated'}. {recovery_hint}."
            )


def find_changed_inputs(first: DatasetMetadata, second: DatasetMetadata) -> list[str]:
    """Returns which of "video" and "text" the datasets `first` and `second` encode differently."""
    if first.differs_from_legacy != second.differs_from_legacy:
        return ["video", "text"]  # The flag does not say which encoder it is about.
    describers = {"video": _describe_video_settings, "text": _describe_text_settings}
    return [name for name, describe in describers.items() if describe(first) != describe(second)]


def _describe_feature_settings(metadata: DatasetMetadata) -> dict[str, Any]:
    """Returns the settings that determine the features, by their names in error messages."""
    encoder_parsing = "complete" if metadata.differs_from_legacy else "as in 0.4"
    return {
        "task": metadata.task,
        **_describe_video_settings(metadata),
        **_describe_text_settings(metadata),
        "reading of the encoders' settings": encoder_parsing,
    }


def _describe_video_settings(metadata: DatasetMetadata) -> dict[str, Any]:
    # The name of a single stream does not affect the features.
    has_several_streams = len(metadata.streams) > 1
    stream_names = ", ".join(stream.name for stream in metadata.streams)
    settings: dict[str, Any] = {
        "set of streams": stream_names if has_several_streams else "a single one"
    }
    for stream in metadata.streams:
        prefix = stream.name if has_several_streams else "video"
        settings[f"{prefix} encoder"] = stream.encoder
        settings[f"{prefix} weights"] = stream.weights_digest
        settings[f"{prefix} fps" if has_several_streams else "fps"] = stream.fps
        settings[f"{prefix} width"] = stream.width
        settings[f"{prefix} row scaling"] = "unit length" if stream.unit_length else "none"
    return settings


def _describe_text_settings(metadata: DatasetMetadata) -> dict[str, Any]:
    return {
        "text encoder": metadata.text_encoder,
        "text width": metadata.text_width,
        "text case": "lower" if metadata.lower_case else "as written",
    }
