"""In-memory moment splits and similarity curves whose events are known exactly."""

import tracemalloc

import numpy as np

from core_jax.data.preprocessing import Preprocessor
from core_jax.dataset import Split
from core_jax.schema import DEFAULT_STREAM_NAME, DatasetMetadata, Moment, StreamMetadata
from morp_jax.task import Moments

QUERY_COUNT = 4
FEATURE_WIDTH = 8
EVENT_SECONDS = 6
EVENT_METADATA = DatasetMetadata(
    task="moments",
    streams=(StreamMetadata(DEFAULT_STREAM_NAME, FEATURE_WIDTH, None, None),),
    text_encoder="files",
    text_width=QUERY_COUNT,
)

# The strength of an event as a function of the position in its window, from 0 to 1.
EVENT_PROFILES = {
    "flat": np.ones_like,
    "fade": lambda position: 1 - abs(2 * position - 1),
    "faint_edges": lambda position: np.where(abs(position - 0.5) < 0.25, 1, 0.4),
    "ramp": lambda position: position,
    "pulses": lambda position: (5 * position).astype(int) % 2 == 0,
}


def make_rated_label(ratings, windows=(), qid=0, **fields):
    """Returns a label with `ratings`, which has a list of the raters' ratings for each clip."""
    return Moment(qid, "v", "a query", windows, fields={"saliency_scores": ratings, **fields})


def make_single_video_split(duration, labels, frames=None):
    """Returns a split of one video. By default, it has one row of zeros for each second."""
    if frames is None:
        frames = np.zeros((int(duration), 1))
    return Split(
        name="train",
        video_ids=["a"],
        duration_seconds=np.array([float(duration)]),
        row_counts=np.array([len(frames)]),
        labels=labels,
        video_index=np.zeros(len(labels), int),
        sentence_embeddings=np.zeros((len(labels), 0)),
        frames=lambda _: frames,
    )


def make_event_split(video_count, duration, events_per_video=1, negated_queries=()):
    """Returns videos of one row a second, in which each event raises its query's column.

    Half of the events of `negated_queries` lower it instead, so no linear map detects them all.
    """
    rng = np.random.default_rng(0)
    frames = rng.normal(0, 0.1, (video_count, duration, FEATURE_WIDTH)).astype(np.float16)
    spacing = duration // events_per_video
    queries = rng.integers(QUERY_COUNT, size=video_count * events_per_video)
    labels = []
    for qid, query in enumerate(queries):
        video_index, position = divmod(qid, events_per_video)
        start = position * spacing + int(rng.integers(spacing - EVENT_SECONDS))
        end = start + EVENT_SECONDS
        is_negated = query in negated_queries and qid % 2 == 1
        frames[video_index, start:end, query] += -1 if is_negated else 1
        labels.append(Moment(qid, str(video_index), f"query {query}", ((start, end),)))
    return Split(
        name="test",
        video_ids=list(map(str, range(video_count))),
        duration_seconds=np.full(video_count, float(duration)),
        row_counts=np.full(video_count, duration, np.int32),
        labels=labels,
        video_index=np.arange(len(labels), dtype=np.int32) // events_per_video,
        sentence_embeddings=np.eye(QUERY_COUNT, dtype=np.float16)[queries],
        frames=frames.__getitem__,
    )


def fit_retriever_task(train):
    """Returns a task with chunks of 30 s and a retriever for `train`, and its preprocessor."""
    preprocessor = Preprocessor.fit(train, 8, True)
    task = Moments(chunk_seconds=30.0, max_unchunked_seconds=45.0)
    return task.learn(train, preprocessor, EVENT_METADATA), preprocessor


def simulate_curves(profile_name, event_level=7.0, label_count=400, clip_count=48):
    """Returns similarity curves with noise of variance 1, and the exact windows of their events."""
    samples_per_clip = 8
    rng = np.random.default_rng(0)
    starts = rng.uniform(0.1, 0.6, label_count)
    windows = np.column_stack([starts, starts + rng.uniform(0.15, 0.3, label_count)])
    times = (np.arange(samples_per_clip * clip_count) + 0.5) / (samples_per_clip * clip_count)
    positions = (times - windows[:, :1]) / np.diff(windows)
    signal = np.where((positions > 0) & (positions < 1), EVENT_PROFILES[profile_name](positions), 0)
    curves = event_level * signal.reshape(label_count, clip_count, samples_per_clip).mean(axis=2)
    return curves + rng.normal(size=curves.shape), windows


def measure_peak_bytes(function, *arguments):
    """Returns the peak memory that `function(*arguments)` allocates."""
    tracemalloc.start()
    try:
        function(*arguments)
        _, peak_bytes = tracemalloc.get_traced_memory()
        return peak_bytes
    finally:
        tracemalloc.stop()
