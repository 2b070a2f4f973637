"""The fields of each HTTP request, with their types and limits.

A GET request has its fields in the query string, and a POST request in a JSON object. Where a field
has an alias, the alias is its name in the request.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from core_jax.errors import UserError
from data_prep.annotations.annotation_set import MAX_TEXT_LENGTH

MAX_NUMERIC_VALUE = 10**9
MAX_LIST_LENGTH = 26
DEFAULT_PAGE_SIZE = 12
MAX_PAGE_SIZE = 60


def _replace_surrogates(value: Any) -> Any:
    """Replaces lone surrogates in a string. JSON can express them, but UTF-8 cannot."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH), BeforeValidator(_replace_surrogates)]
TextList = Annotated[list[Text], Field(max_length=MAX_LIST_LENGTH)]
Number = Annotated[float, Field(ge=0, le=MAX_NUMERIC_VALUE, allow_inf_nan=False)]
Index = Annotated[int, Field(ge=0, le=MAX_NUMERIC_VALUE)]
PageSize = Annotated[int, Field(ge=0, le=MAX_PAGE_SIZE)]
Window = tuple[Number, Number]  # (start, end) in seconds.


class BaseRequest(BaseModel):
    """A request without fields, and the base class of the others. Unknown fields are ignored."""

    @classmethod
    def parse_fields(cls, fields: Any) -> Self:
        """Validates `fields`, a query string's mapping or a parsed JSON body. Null means absent.

        Raises:
            UserError: If a field is missing or invalid. The message names the first such field.
        """
        if not isinstance(fields, Mapping):
            raise UserError("the request body must be a JSON object")
        non_null_fields = {name: value for name, value in fields.items() if value is not None}
        try:
            return cls.model_validate(non_null_fields)
        except ValidationError as error:
            raise UserError(_format_validation_error(error)) from None


class PageRequest(BaseRequest):
    """Selects `page_size` items of a list, from the index `start`."""

    start: Index = 0
    page_size: PageSize = DEFAULT_PAGE_SIZE


class VideoListRequest(PageRequest):
    """Selects the videos whose ID contains `text`. `refresh` rescans the directory first."""

    text: Text = ""
    refresh: bool = Field(False, alias="fresh")


class VideoRequest(BaseRequest):
    """Names a video by its ID. With `run`, the directory of that run's dataset is tried first."""

    video: Text
    run: Text = ""


class SegmentRequest(VideoRequest):
    """Selects a transcoded segment of a video."""

    segment_index: Index = Field(alias="number")


class ThumbnailRequest(VideoRequest):
    """Selects the frame at `time` seconds, or by default the middle of the video."""

    time: Number | None = None


class ClipRequest(VideoRequest):
    """Selects the window of a video to export."""

    window: Window


class ModelRequest(BaseRequest):
    """Names a run to use as the model, or "" for training-free search."""

    model: Text


class SearchRequest(ModelRequest):
    """Asks for the `max_count` best moments for `query`."""

    query: Text
    max_count: PageSize = Field(DEFAULT_PAGE_SIZE, alias="top")


class CurvesRequest(ModelRequest):
    """Asks for the similarity and highlight curves of `query` over `video`."""

    video: Text
    query: Text


class QuestionRequest(ModelRequest):
    """Asks `question` about `video`, as multiple choice if it has `options`."""

    video: Text
    question: Text
    options: TextList = []


class RunRequest(BaseRequest):
    """Names one of the served runs."""

    run: Text


class ReviewRequest(RunRequest):
    """Selects the label at `position`, or else the first unreviewed label after `after`."""

    position: Index | None = None
    after: Index | None = None


class VerdictListRequest(RunRequest, PageRequest):
    """Selects a page of a run's reviewed labels."""


class VerdictRequest(RunRequest):
    """Applies `action` to the label `qid`, provided that it still has `version`.

    `text` and `answer` are corrections for the actions "correct" and "accept". `window` is a
    correction for "correct".
    """

    action: Literal["correct", "accept", "irrelevant", "undo"]
    qid: Text
    version: Text
    text: Text | None = None
    answer: Text | None = None
    window: Window | None = None


class LabelListRequest(PageRequest):
    """Selects a page of the new labels of `video`. Without `video`, the page is empty."""

    video: Text | None = None


class NewLabelRequest(VideoRequest):
    """Adds a question if `question` is set, or else a moment. A question's `window` is optional."""

    query: Text = ""
    question: Text | None = None
    answer: Text = ""
    wrong_answers: TextList = Field([], alias="wrong")
    window: Window | None = None


class LabelRequest(BaseRequest):
    """Names a new label by its file, a key of `Labels.files_by_type`, and its qid."""

    label_type: Literal["moments", "questions", "choices"] = Field(alias="kind")
    qid: Text


class PredictionListRequest(RunRequest, PageRequest):
    """Selects a page of predictions with the filters of `Mistakes.select`.

    `split` defaults to the run's first scored split.
    """

    split: Text | None = None
    text: Text = ""
    label_type: Text = Field("", alias="type")
    min_length: Number = Field(0, alias="shortest")
    max_length: Number = Field(MAX_NUMERIC_VALUE, alias="longest")


def _format_validation_error(error: ValidationError) -> str:
    """Returns the first failure as a sentence, such as "`window[1]` must be a finite number"."""
    failure = error.errors()[0]
    name, *indices = failure["loc"]
    field = str(name) + "".join(f"[{index}]" for index in indices)
    if failure["type"] == "missing":
        return f"`{field}` is required"
    # Pydantic's messages have the form "Input should be ..." or "String should have ...".
    requirement = re.sub(r"^\w+ should ", "must ", failure["msg"])
    return f"`{field}` {requirement}"
