"""Labels videos in parallel with a multimodal model, and writes the labels as annotation files."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from core_jax.errors import UserError
from core_jax.io import files, tables
from core_jax.schema import WindowSeconds
from data_prep.jobs.worker_pool import map_in_threads
from data_prep.labelling import prompts, responses
from data_prep.labelling.endpoint import ChatEndpoint
from data_prep.labelling.frame_grid import convert_frame_range_to_seconds, render_frame_grid
from data_prep.labelling.responses import LabelingError
from data_prep.video.decoding import read_video_duration

logger = logging.getLogger(__name__)


@dataclass
class VideoLabelingResult:
    """The labels of one video.

    Attributes:
        video_id: The video's id.
        duration_seconds: The video's duration, or 0 if it is unreadable.
        windows_by_text: The windows of each sentence. A description has no windows.
        errors: The reasons why the video, or some of its events, got no label.
    """

    video_id: str
    duration_seconds: float = 0.0
    windows_by_text: dict[str, list[WindowSeconds]] = field(default_factory=dict)
    errors: list[LabelingError] = field(default_factory=list)


@dataclass(frozen=True)
class VideoLabeler:
    """Generates pseudo-labels with one request for each video (Vid-Morp, section 3.2).

    Attributes:
        endpoint: The multimodal model.
        label_type: "moments" for sentences with windows, or "descriptions" for one text per video.
        frame_count: The number of frames in the grid that the model sees.
        instructions: Text that replaces the default instructions in the prompt.
        use_schema: Whether to request structured output with a JSON schema.
        max_events: The maximum number of events that the schema allows for one video.
    """

    endpoint: ChatEndpoint
    label_type: prompts.LabelTypeName = "moments"
    frame_count: int = 16
    instructions: str | None = None
    use_schema: bool = True
    max_events: int = 8

    def label_videos(
        self, video_paths: Mapping[str, Path], worker_count: int
    ) -> list[VideoLabelingResult]:
        """Labels videos in parallel, and logs each error when it occurs.

        Args:
            video_paths: The file of each video id.
            worker_count: The number of concurrent requests.

        Returns:
            A result for each video, in the order of `video_paths`.

        Raises:
            UserError: If the endpoint fails in a way that would affect every video.
        """

        def label_and_log(video_id: str) -> VideoLabelingResult:
            result = self.label_video(video_id, video_paths[video_id])
            for error in result.errors:
                logger.warning("%s: %s", video_id, error)
            return result

        return map_in_threads(label_and_log, video_paths, worker_count, self.endpoint.stop_event)

    def label_video(self, video_id: str, path: Path) -> VideoLabelingResult:
        """Returns the labels of the video `video_id` at `path`, with any errors specific to it."""
        try:
            duration_seconds = read_video_duration(path)
            jpeg = render_frame_grid(path, duration_seconds, self.frame_count)
        except UserError as error:
            decoding_error = LabelingError("unreadable video", str(error))
            return VideoLabelingResult(video_id, errors=[decoding_error])
        try:
            response = self._request_labels(jpeg)
            if self.label_type == "descriptions":
                description = responses.parse_description(response)
                return VideoLabelingResult(video_id, duration_seconds, {description: []})
            ranges_by_sentence, event_errors = responses.parse_events(response, self.frame_count)
        except LabelingError as error:
            return VideoLabelingResult(video_id, duration_seconds, errors=[error])
        windows_by_text = {}
        for sentence, frame_ranges in ranges_by_sentence.items():
            windows_by_text[sentence] = [
                convert_frame_range_to_seconds(*frame_range, duration_seconds, self.frame_count)
                for frame_range in frame_ranges
            ]
        return VideoLabelingResult(video_id, duration_seconds, windows_by_text, event_errors)

    def _request_labels(self, jpeg: bytes) -> responses.ChatResponse:
        prompt = prompts.build_label_prompt(self.label_type, self.frame_count, self.instructions)
        schema = None
        if self.use_schema:
            schema = prompts.build_label_schema(self.label_type, self.frame_count, self.max_events)
        return self.endpoint.fetch_response(prompt, jpeg, schema)


def write_moments(path: Path, results: Sequence[VideoLabelingResult]) -> None:
    """Writes the moments in `results` to `path` as JSON Lines, in the format of QVHighlights.

    A `qid` is `VIDEO_ID#INDEX`, so it does not change when other videos are added.
    """
    rows = (
        {
            "qid": f"{result.video_id}#{index}",
            "vid": result.video_id,
            "query": query,
            "duration": round(result.duration_seconds, 3),
            "relevant_windows": windows,
        }
        for result in results
        for index, (query, windows) in enumerate(result.windows_by_text.items())
    )
    files.write_jsonl(path, rows)


def write_descriptions(path: Path, results: Sequence[VideoLabelingResult]) -> None:
    """Writes the descriptions in `results` to `path`, as a `video,description` table."""
    rows = ((result.video_id, text) for result in results for text in result.windows_by_text)
    tables.write_table(path, ("video", "description"), rows)
