"""The names that annotation files use for each column or JSON key.

Names are compared without regard to letter case, spaces and underscores.
"""

from collections.abc import Iterable

VIDEO_ALIASES = ("video_id", "vid", "video_name", "video_file", "filename", "file")
QID_ALIASES = ("question_id", "query_id", "id")
QUERY_ALIASES = ("sentence", "caption", "description", "text")
START_ALIASES = ("start_time", "start_seconds", "start_sec", "start_s", "begin", "from")
END_ALIASES = ("end_time", "end_seconds", "end_sec", "end_s", "stop", "to")
WINDOWS_ALIASES = ("relevant_windows", "timestamps", "timestamp")
SPLIT_ALIASES = ("subset",)
DURATION_ALIASES = ("video_duration", "video_length", "duration")
ANSWER_INDEX_ALIASES = (
    "answer_index",
    "answer_idx",
    "answer_id",
    "choice",
    "correct_option",
    "correct_choice",
)

# Columns of a prediction file that describe a prediction, and never contain one.
PREDICTION_METADATA_COLUMNS = (
    *("rationale", "reason", "reasoning", "explanation", "thought", "thinking", "prompt"),
    *("model", "model_name", "model_id", "run", "seed", "index", "Unnamed: 0", "num_frames"),
    *("confidence", "score", "probability", "correct", "is_correct", "latency", "latency_ms"),
)

# Aliases that often mean something else. They get a role only if no other column matches it.
GENERIC_ALIASES = frozenset(
    ("id", "file", "filename", "video_file", "text", "description", "from", "to", "timestamp")
) | {"duration", "choice", "answer_id", "answer_type"}

_LABEL_PAGE_COLUMNS = frozenset(("qid", "video", "question", "start", "end", "duration"))


def is_label_page_header(column_names: Iterable[str]) -> bool:
    """Returns whether `column_names` are those of a question file that `vidsift serve` wrote.

    In such a file, answers are always texts and times are always evidence.
    """
    return set(column_names) - {"answer", "options", "answer_text"} == _LABEL_PAGE_COLUMNS
