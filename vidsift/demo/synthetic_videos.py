"""The demo's synthetic videos and their labels.

In each 16-second video, three colored shapes appear one after another. The true moments, answers
and descriptions follow from that scene, and noisy labels are simulated from the true ones.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

VIDEO_DURATION_SECONDS = 16
VIDEO_FPS = 2
FRAME_SIZE_PIXELS = 64
NOISE_BLOCK_PIXELS = 4  # Pixel noise is constant within square blocks of this size.
EVENTS_PER_SCENE = 3

RGB_BY_COLOR = {
    "red": (225, 50, 45),
    "green": (50, 190, 70),
    "blue": (55, 90, 235),
    "yellow": (235, 215, 50),
    "purple": (185, 60, 215),
    "cyan": (50, 210, 220),
}
_y, _x = np.mgrid[-1 : 1 : FRAME_SIZE_PIXELS * 1j, -1 : 1 : FRAME_SIZE_PIXELS * 1j]
SHAPE_MASKS = {
    "ball": np.hypot(_x, _y) < 0.45,
    "ring": abs(np.hypot(_x, _y) - 0.75) < 0.13,
    "pole": (abs(_x) < 0.16) & (abs(_y) < 0.9),
    "beam": (abs(_y) < 0.16) & (abs(_x) < 0.9),
}
QUERY_TEMPLATES = ("a {} appears", "the {} is shown", "we see a {}")
# Each describes the events {0}, {1} and {2} in that temporal order, with a different word order.
DESCRIPTION_TEMPLATES = (
    "A person shows a {0}, and then they show a {1}. Later they show a {2}.",
    "A person shows a {1} after they show a {0}. Then they show a {2}.",
    "A person shows a {0}. Before they show a {2}, they show a {1}.",
)

# The three types of error in machine-generated moment labels (Vid-Morp, figure 4).
EMPTY_VIDEO_FRACTION = 0.15  # Videos that have labels although they contain no event.
MISMATCHED_QUERY_FRACTION = 0.2  # Queries that describe a random event.
BOUNDARY_JITTER_SECONDS = 1.5  # The standard deviation of a boundary's error.
BOUNDARY_BIAS = 0.6  # The mean outward error of a boundary, in standard deviations.
MIN_HALF_LENGTH_SECONDS = 0.25  # A noisy window extends at least this far from the true center.

AnnotationCells = tuple[str | float, ...]
MOMENT_COLUMNS = ("video", "start", "end", "query")
DESCRIPTION_COLUMNS = ("video", "description", "split")
QA_COLUMNS = ("video", "question", "answer", "type")


class ShapeEvent(NamedTuple):
    """The interval in which one colored shape is visible."""

    color: str
    shape: str
    start_seconds: float
    end_seconds: float

    @property
    def name(self) -> str:
        """The color and the shape, such as "red ball"."""
        return f"{self.color} {self.shape}"


Scene = Sequence[ShapeEvent]


def sample_scene(rng: np.random.Generator) -> Scene:
    """Samples three disjoint events of 2 to 4 s from `rng`, with distinct colors and shapes."""
    frame_counts = rng.integers(2 * VIDEO_FPS, 4 * VIDEO_FPS + 1, size=EVENTS_PER_SCENE)
    idle_frame_count = VIDEO_DURATION_SECONDS * VIDEO_FPS - frame_counts.sum()
    gaps = rng.multinomial(idle_frame_count, rng.dirichlet(np.ones(EVENTS_PER_SCENE + 1)))
    ends = np.cumsum(frame_counts + gaps[:EVENTS_PER_SCENE]) / VIDEO_FPS
    starts = ends - frame_counts / VIDEO_FPS
    colors = rng.permutation(list(RGB_BY_COLOR)).tolist()
    shapes = rng.permutation(list(SHAPE_MASKS)).tolist()
    return [ShapeEvent(*fields) for fields in zip(colors, shapes, starts, ends)]


def render_video(events: Scene, path: Path, rng: np.random.Generator) -> None:
    """Writes `events` as an MP4 file at `path`, with a background, jitter and noise from `rng`."""
    background_rgb = rng.integers(30, 70, size=3)
    with av.open(str(path), "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=VIDEO_FPS, bit_rate=40_000)
        stream.cctx.width = FRAME_SIZE_PIXELS
        stream.cctx.height = FRAME_SIZE_PIXELS
        for time in np.arange(VIDEO_DURATION_SECONDS * VIDEO_FPS) / VIDEO_FPS:
            pixels = _render_frame(events, time, background_rgb, rng)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())


def _render_frame(
    events: Scene, time: float, background_rgb: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Returns the uint8 RGB frame at `time` seconds."""
    pixels = np.full((FRAME_SIZE_PIXELS, FRAME_SIZE_PIXELS, 3), background_rgb, float)
    for event in events:
        if event.start_seconds <= time < event.end_seconds:
            offset = rng.integers(-2, 3, size=2).tolist()
            mask = np.roll(SHAPE_MASKS[event.shape], offset, axis=(0, 1))
            pixels[mask] = RGB_BY_COLOR[event.color]
    block_count = FRAME_SIZE_PIXELS // NOISE_BLOCK_PIXELS
    noise = rng.normal(0, 6, (block_count, block_count, 3))
    pixels += noise.repeat(NOISE_BLOCK_PIXELS, axis=0).repeat(NOISE_BLOCK_PIXELS, axis=1)
    return pixels.clip(0, 255).astype(np.uint8)


def make_moment_rows(
    video_id: str, events: Scene, rng: np.random.Generator
) -> list[AnnotationCells]:
    """Returns `MOMENT_COLUMNS` of `video_id` for each of `events`, with templates from `rng`."""
    rows: list[AnnotationCells] = []
    for event in events:
        query = rng.choice(QUERY_TEMPLATES).format(event.name)
        rows.append((video_id, event.start_seconds, event.end_seconds, query))
    return rows


def make_qa_rows(video_id: str, events: Scene, rng: np.random.Generator) -> list[AnnotationCells]:
    """Returns `QA_COLUMNS` of `video_id` for questions on the colors and shapes of `events`.

    Two yes/no questions ask about a present and an absent color, which are drawn from `rng`.
    """
    present_colors = [event.color for event in events]
    absent_colors = [color for color in RGB_BY_COLOR if color not in present_colors]
    rows: list[AnnotationCells] = []
    for event in events:
        rows.append((video_id, f"what colour is the {event.shape}", event.color, "colour"))
    for event in events:
        rows.append((video_id, f"what is the {event.color} thing", event.shape, "shape"))
    rows.append((video_id, f"is anything {rng.choice(present_colors)}", "yes", "presence"))
    rows.append((video_id, f"is anything {rng.choice(absent_colors)}", "no", "presence"))
    return rows


def make_description(events: Scene, rng: np.random.Generator) -> str:
    """Returns a description of all three `events` without times, with a template from `rng`."""
    template = str(rng.choice(DESCRIPTION_TEMPLATES))
    return template.format(*(event.name for event in events))


def simulate_noisy_annotations(events: Scene, rng: np.random.Generator) -> Scene:
    """Returns `events` with jittered boundaries and some wrong colors and shapes.

    Args:
        events: The true events. If there are none, three spurious events are returned.
        rng: The source of the errors.
    """
    noisy_events = []
    for event in events or sample_scene(rng):
        is_mismatched = rng.random() < MISMATCHED_QUERY_FRACTION
        described_event = sample_scene(rng)[0] if is_mismatched else event
        start_error, end_error = BOUNDARY_JITTER_SECONDS * rng.normal(BOUNDARY_BIAS, 1, size=2)
        center = (event.start_seconds + event.end_seconds) / 2
        start = np.clip(event.start_seconds - start_error, 0, center - MIN_HALF_LENGTH_SECONDS)
        end = np.clip(
            event.end_seconds + end_error, center + MIN_HALF_LENGTH_SECONDS, VIDEO_DURATION_SECONDS
        )
        noisy_events.append(
            ShapeEvent(described_event.color, described_event.shape, round(start, 2), round(end, 2))
        )
    return noisy_events
