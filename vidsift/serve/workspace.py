"""The state of one server: its video directories, runs, models and label files."""

import contextlib
import functools
import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from core_jax.dataset import Dataset
from core_jax.errors import UserError
from core_jax.io import files
from data_prep.features.cache import get_file_signature
from data_prep.features.readers import FEATURE_FILE_SUFFIXES
from data_prep.video.discovery import list_videos
from vidsift.runs.directory import RunDirectory
from vidsift.runs.outputs import list_scored_splits, open_run_dataset
from vidsift.serve.labelling import Labels
from vidsift.serve.mistakes import Mistakes
from vidsift.serve.playback import TranscodingCache, get_video_reader
from vidsift.serve.reviewing import Review
from vidsift.serve.search_engine import SearchEngine
from vidsift.serve.video_resolver import VideoResolver
from vidsift.sharing.directory import (
    HubReference,
    is_export,
    open_model_directory,
    require_not_export,
)
from vidsift.task_registry import TASK_REGISTRY

if TYPE_CHECKING:
    from vidsift.inference.model import Model

TRAINING_FREE_MODEL_NAME = ""  # Every other model has the name of its run.


class Workspace:
    """Everything that one server serves. Models, audits and predictions are loaded on first use.

    Args:
        video_directory: The videos to search and label. It defaults to the first directory that a
            run's dataset was prepared from.
        runs: The local directories of runs or exports, or `hf://OWNER/NAME[@REVISION]`.
        label_directory: Where new labels are written.
        durations: The duration in seconds of each feature file's video, by video ID.
        follow_links: Whether to serve symbolic links to files outside the video directories.
        **model_options: Keyword arguments of `vidsift.load`. `encoder` and `fps` apply only to
            training-free search.

    Attributes:
        runs: The runs, by the shortest path suffix that distinguishes them.
        video_directories: `video_directory`, followed by those of the runs' datasets.
        primary_directory: The first of those, which is searched and labeled, or None.
        has_explicit_directory: Whether `video_directory` was specified.
        video_resolver: Finds files in `video_directories`.
        labels: The files of new labels.
        transcoding_cache: The transcoded segments of all videos.

    Raises:
        UserError: If there is neither a directory nor a run, or if one of them is invalid.
    """

    def __init__(
        self,
        video_directory: str | Path | None = None,
        runs: Sequence[str | Path] = (),
        label_directory: str | Path = "labels",
        *,
        durations: Mapping[str, float] | None = None,
        follow_links: bool = False,
        **model_options: Any,
    ) -> None:
        if not (video_directory or runs):
            raise UserError("specify a directory of videos, a --run, or both")
        if video_directory and not Path(video_directory).is_dir():
            raise UserError(f"{video_directory} is not a directory")
        if any(files.is_bucket_path(run) and not HubReference.parse(run) for run in runs):
            raise UserError("a run in a bucket cannot be served: copy it to this machine")
        self.runs = _open_named_runs(runs)
        self._query_command_by_run = {
            name: TASK_REGISTRY[run.read_manifest().dataset_metadata.task].query_command
            for name, run in self.runs.items()
        }

        self.has_explicit_directory = bool(video_directory)
        self._explicit_directory = (
            Path(os.path.abspath(video_directory)) if video_directory else None
        )
        self._video_directory_by_run = {
            name: _find_video_directory(run) for name, run in self.runs.items()
        }
        directories = [self._explicit_directory, *self._video_directory_by_run.values()]
        self.video_directories = list(dict.fromkeys(filter(None, directories)))
        self.primary_directory = self.video_directories[0] if self.video_directories else None
        self.video_resolver = VideoResolver(self.video_directories, follow_links)

        self.labels = Labels(label_directory)
        self.transcoding_cache = TranscodingCache()
        self._model_options = model_options
        self._search_engines = {
            name: SearchEngine(
                functools.partial(self._load_model, name), self.primary_directory, durations
            )
            for name in (TRAINING_FREE_MODEL_NAME, *self.runs)
        }
        self._cache: dict[tuple, tuple[Any, Any]] = {}  # By key: (version, value).
        self._cache_locks: dict[tuple, threading.Lock] = defaultdict(threading.Lock)

    def list_model_names(self, command: str) -> list[str]:
        """Returns the models that support `command`, which is "find" or "ask".

        The models that suit the primary directory are first: those that can encode videos if it has
        videos, and the others if it has only feature files.
        """
        names = [name for name in self.runs if self._query_command_by_run[name] == command]
        if command == "find":
            names.append(TRAINING_FREE_MODEL_NAME)
        has_videos = self._has_video_files()
        return sorted(names, key=lambda name: self._can_encode_videos(name) != has_videos)

    def get_search_engine(self, model_name: str) -> SearchEngine:
        """Returns the engine of `model_name`, a run's name or `TRAINING_FREE_MODEL_NAME`."""
        if model_name != TRAINING_FREE_MODEL_NAME:
            self._require_run(model_name)
        return self._search_engines[model_name]

    def get_run(self, run_name: str) -> RunDirectory:
        """Returns the run called `run_name`, with its labels and predictions.

        Raises:
            UserError: If it is not being served, or is an export.
        """
        self._require_run(run_name)
        require_not_export(self.runs[run_name].path, "this page")
        return self.runs[run_name]

    def get_review(self, run_name: str) -> Review:
        """Returns the review of `run_name`, which is reused until the run's task changes."""
        run = self.get_run(run_name)
        task_name = run.read_manifest().dataset_metadata.task
        return self._get_cached_value(
            ("review", run_name), task_name, lambda: Review(Path(run.path))
        )

    def get_mistakes(self, run_name: str, split: str) -> Mistakes:
        """Returns the predictions of `run_name` on `split`, cached until its metrics change."""
        run = self.get_run(run_name)
        if split not in list_scored_splits(run):
            raise UserError(f"the run {run_name} was not scored on the split {split!r}")
        metrics_signature = get_file_signature(Path(run.metrics_path))
        return self._get_cached_value(
            ("mistakes", run_name, split),
            metrics_signature,
            lambda: Mistakes(Path(run.path), split),
        )

    def get_video_ids(self, video: str) -> list[str]:
        """Returns the IDs of `video` in the primary directory, with its path ID first."""
        if self.primary_directory is None:
            return [video]
        return self.video_resolver.get_video_ids(video, self.primary_directory)

    def resolve_video_path(self, video: str, run_name: str = "") -> Path:
        """Returns the file of a video.

        Args:
            video: The video's ID.
            run_name: If it is set, the directory of that run's dataset is searched, and then the
                explicit `video_directory`. Otherwise only the primary directory is searched.

        Raises:
            VideoNotFoundError: If those directories do not have the video.
        """
        if run_name:
            self._require_run(run_name)
            directories = [self._video_directory_by_run[run_name], self._explicit_directory]
        else:
            directories = [self.primary_directory]
        return self.video_resolver.resolve_path(video, list(filter(None, directories)))

    def resolve_encodable_path(self, video: str, run_name: str) -> Path:
        """Returns the file in the primary directory from which `run_name` can encode `video`.

        The feature file is preferred if the directory has no videos or the run cannot encode them.
        """
        prefers_features = not (self._has_video_files() and self._can_encode_videos(run_name))
        if self.primary_directory and prefers_features:
            with contextlib.suppress(UserError, KeyError):
                return list_videos(self.primary_directory, FEATURE_FILE_SUFFIXES)[video]
        return self.resolve_video_path(video)

    def get_duration_seconds(self, video: str, run_name: str = "") -> float | None:
        """Returns the duration of `video` from its file, or else from the run's training split.

        The result is None if neither has it. `run_name` is as for `resolve_video_path`.
        """
        with contextlib.suppress(UserError):
            return get_video_reader(self.resolve_video_path(video, run_name)).duration_seconds
        with contextlib.suppress(UserError):
            dataset = open_run_dataset(self.get_run(run_name))
            duration_by_video = self._get_cached_value(
                ("durations", run_name), dataset.fingerprint, lambda: _read_train_durations(dataset)
            )
            return duration_by_video.get(video) or None
        return None

    def close(self) -> None:
        """Deletes the transcoded files and stops indexing."""
        self.transcoding_cache.close()
        for engine in self._search_engines.values():
            engine.stop_indexing()

    def _load_model(self, model_name: str) -> Model:
        from core_jax.distributed.initialization import enable_compilation_cache
        from vidsift.inference.model import load

        enable_compilation_cache()
        if model_name == TRAINING_FREE_MODEL_NAME:
            return load(**self._model_options)
        # A run's dataset determines its encoder and frame rate.
        run_options = {
            name: value
            for name, value in self._model_options.items()
            if name not in ("encoder", "fps")
        }
        return load(Path(self.runs[model_name].path), **run_options)

    def _has_video_files(self) -> bool:
        """Returns whether there is a primary directory with at least one video file."""
        if self.primary_directory is None:
            return False
        return bool(self.video_resolver.get_video_paths(self.primary_directory))

    def _can_encode_videos(self, model_name: str) -> bool:
        """Returns False for a run whose dataset has features from an unknown encoder."""
        if model_name == TRAINING_FREE_MODEL_NAME:
            return True
        self._require_run(model_name)
        streams = self.runs[model_name].read_manifest().dataset_metadata.streams
        return all(stream.encoder for stream in streams)

    def _require_run(self, run_name: str) -> None:
        if run_name not in self.runs:
            raise UserError(f"no run named {run_name!r} is being served. Add it with --run DIR.")

    def _get_cached_value[T](self, key: tuple, version: Any, compute_value: Callable[[], T]) -> T:
        """Returns the value for `key`, and calls `compute_value` only if `version` has changed."""
        with self._cache_locks[key]:
            if key not in self._cache or self._cache[key][0] != version:
                self._cache[key] = (version, compute_value())
            return self._cache[key][1]


def _open_named_runs(sources: Sequence[str | Path]) -> dict[str, RunDirectory]:
    """Names each run by the last N components of its path, for the lowest N that is unambiguous."""
    runs_by_path = {}
    for source in sources:
        run = open_model_directory(source)
        runs_by_path[Path(source if HubReference.parse(source) else run.path)] = run
    for component_count in itertools.count(1):
        runs_by_name = {
            Path(*path.parts[-component_count:]).as_posix(): run
            for path, run in runs_by_path.items()
        }
        if len(runs_by_name) == len(runs_by_path):
            break
    return runs_by_name


def _find_video_directory(run: RunDirectory) -> Path | None:
    """Returns the directory from which the dataset of `run` was prepared, if both still exist."""
    if is_export(run.path):
        return None
    with contextlib.suppress(UserError):
        directory = open_run_dataset(run).video_directory
        if directory and os.path.isdir(directory):
            return Path(directory)
    return None


def _read_train_durations(dataset: Dataset) -> dict[str, float]:
    train_split = dataset.split("train")
    return dict(zip(train_split.video_ids, train_split.duration_seconds.tolist()))
