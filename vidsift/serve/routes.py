"""The handler of each route. It calls the Python API, and returns the JSON that the pages read.

A handler that changes a file returns only the result of that change. The page loads its new state
in a separate request, so that a failure to read is never reported as a failure to save. A paged
list has the keys `count`, the total over all pages, and `items`.
"""

import itertools
from pathlib import Path
from typing import Any

from starlette.background import BackgroundTask
from starlette.responses import FileResponse, Response

from core_jax.errors import UserError
from core_jax.io.key_map import KeyMap
from data_prep.video.discovery import get_path_id
from vidsift.runs.outputs import list_scored_splits
from vidsift.serve import playback, request_models
from vidsift.serve.mistakes import ScoredPrediction
from vidsift.serve.retraining import retraining
from vidsift.serve.reviewing import ReviewItem
from vidsift.serve.search_engine import IndexingProgress, MomentHit, QueryCurves
from vidsift.serve.workspace import Workspace

# The review page lists the labels from 2 before the current one to 4 after it.
NEARBY_LABELS_BEFORE = 2
NEARBY_LABELS_AFTER = 4
MAX_SKIPPED_VIDEO_EXAMPLES = 5
MAX_LABEL_TYPES = 200  # The most options in the errors page's type filter.

JsonObject = dict[str, Any]

# The JSON keys that the JavaScript in static/ reads.
_INDEXING_PROGRESS_KEYS = KeyMap(
    IndexingProgress,
    state="state",
    processed_count="read",
    total_count="to_read",
    current_video="current",
    searchable_count="searchable",
    skipped_videos="skipped",
    error_message="error",
)
_MOMENT_HIT_KEYS = KeyMap(
    MomentHit, video="video", start="start", end="end", score="score", is_match="is_match"
)
_QUERY_CURVES_KEYS = KeyMap(
    QueryCurves, duration="duration", similarity="similarity", highlights="highlights"
)
_REVIEW_ITEM_KEYS = KeyMap(
    ReviewItem,
    position="position",
    qid="qid",
    video="video",
    text="text",
    window="window",
    answer="answer",
    options="options",
    clip="clip",
    original_window="given",
    proposed_window="proposed",
    proposed_answer="proposed_answer",
    suspicion="suspicion",
    action="action",
    verdict="verdict",
    version="version",
)
_SCORED_PREDICTION_KEYS = KeyMap(
    ScoredPrediction,
    qid="qid",
    video="video",
    duration="duration",
    text="text",
    type="type",
    score="score",
    grade="grade",
    tracks="tracks",
    clip="clip",
)


def get_overview(workspace: Workspace, request: request_models.BaseRequest) -> JsonObject:
    """Returns the video directory, the runs (those with an audit first) and the default page."""
    directory = workspace.primary_directory
    return {
        "folder": None if directory is None else str(directory),
        "runs": sorted(workspace.runs, key=lambda name: not workspace.runs[name].has_audit),
        "finders": workspace.list_model_names("find"),
        "askers": workspace.list_model_names("ask"),
        "first": "search" if workspace.has_explicit_directory else "review",
    }


def list_videos(workspace: Workspace, request: request_models.VideoListRequest) -> JsonObject:
    """Returns a page of the videos in the primary directory."""
    directory = workspace.primary_directory
    if directory is None:
        return {"count": 0, "items": []}
    paths_by_id = workspace.video_resolver.get_video_paths(directory, refresh=request.refresh)
    filter_text = request.text.casefold()
    video_ids = [video_id for video_id in paths_by_id if filter_text in video_id.casefold()]
    items = [
        {"name": video_id, "path_id": get_path_id(directory, paths_by_id[video_id])}
        for video_id in _select_page(video_ids, request)
    ]
    return {"count": len(video_ids), "items": items}


def get_video_metadata(workspace: Workspace, request: request_models.VideoRequest) -> JsonObject:
    """Returns a video's duration, and either how to play it or why it cannot be played."""
    try:
        path = workspace.resolve_video_path(request.video, request.run)
        media_type = playback.get_playable_media_type(path)
        reader = playback.get_video_reader(path)
    except (UserError, OSError) as error:
        duration = workspace.get_duration_seconds(request.video, request.run)
        return {"duration": duration, "fault": str(error)}
    metadata: JsonObject = {
        "duration": reader.duration_seconds,
        "damage": reader.damage_description,
        "direct": media_type is not None,
        "stride": playback.SEGMENT_STRIDE_SECONDS,
    }
    if not request.run:
        metadata["path_id"] = workspace.get_video_ids(request.video)[0]
    return metadata


def get_video_file(workspace: Workspace, request: request_models.VideoRequest) -> Response:
    """Sends the original file of a video that browsers can play."""
    path = workspace.resolve_video_path(request.video, request.run)
    media_type = playback.get_playable_media_type(path)
    if media_type is None:
        raise UserError(f"a browser cannot play {request.video} without transcoding")
    return FileResponse(path, media_type=media_type)


def get_video_segment(workspace: Workspace, request: request_models.SegmentRequest) -> Response:
    """Sends one transcoded segment of a video."""
    path = workspace.resolve_video_path(request.video, request.run)
    segment_path = workspace.transcoding_cache.transcode_segment(path, request.segment_index)
    return FileResponse(segment_path, media_type="video/mp4")


def get_thumbnail(workspace: Workspace, request: request_models.ThumbnailRequest) -> Response:
    """Sends one frame of a video as a small JPEG."""
    path = workspace.resolve_video_path(request.video, request.run)
    time = request.time
    if time is None:
        time = playback.get_video_reader(path).duration_seconds / 2
    return Response(playback.render_thumbnail(path, time), media_type="image/jpeg")


def export_clip(workspace: Workspace, request: request_models.ClipRequest) -> Response:
    """Sends a window of a video as an MP4 file, which is deleted once it has been sent."""
    path = workspace.resolve_video_path(request.video, request.run)
    clip_path = workspace.transcoding_cache.export_clip(path, *request.window)
    cleanup_task = BackgroundTask(clip_path.unlink)
    return FileResponse(clip_path, media_type="video/mp4", background=cleanup_task)


def start_indexing(workspace: Workspace, request: request_models.ModelRequest) -> JsonObject:
    """Starts to index the directory's new videos in the background, and returns the progress."""
    workspace.get_search_engine(request.model).start_indexing()
    return get_indexing_progress(workspace, request)


def get_indexing_progress(workspace: Workspace, request: request_models.ModelRequest) -> JsonObject:
    """Returns the progress of indexing, with the number and a few IDs of the skipped videos."""
    progress = workspace.get_search_engine(request.model).progress
    return _INDEXING_PROGRESS_KEYS.to_dict(progress) | {
        "skipped": len(progress.skipped_videos),
        "examples": sorted(progress.skipped_videos)[:MAX_SKIPPED_VIDEO_EXAMPLES],
    }


def search_moments(workspace: Workspace, request: request_models.SearchRequest) -> JsonObject:
    """Returns the best moments for a query, and the number of videos that were searched."""
    engine = workspace.get_search_engine(request.model)
    result = engine.search_moments(request.query, max(request.max_count, 1))
    return {
        "moments": [_MOMENT_HIT_KEYS.to_dict(moment) for moment in result.moments],
        "searched": result.video_count,
    }


def compute_query_curves(workspace: Workspace, request: request_models.CurvesRequest) -> JsonObject:
    """Returns the similarity and highlight curves of a query over one video."""
    engine = workspace.get_search_engine(request.model)
    return _QUERY_CURVES_KEYS.to_dict(engine.compute_query_curves(request.video, request.query))


def answer_question(workspace: Workspace, request: request_models.QuestionRequest) -> JsonObject:
    """Returns a QA run's answers to a question about one video, most probable first."""
    path = workspace.resolve_encodable_path(request.video, request.model)
    engine = workspace.get_search_engine(request.model)
    answers = [
        {"answer": answer.answer, "probability": answer.probability, "evidence": answer.evidence}
        for answer in engine.answer_question(path, request.question, request.options)
    ]
    return {"answers": answers}


def get_review_state(workspace: Workspace, request: request_models.ReviewRequest) -> JsonObject:
    """Returns the requested label with its neighbors, and the review's counts and warnings."""
    review = workspace.get_review(request.run)
    position = request.position
    if position is None:
        position = review.find_next_unreviewed_index(-1 if request.after is None else request.after)
    if position is None:  # Every label has a verdict.
        position = request.after or 0
    position = min(position, len(review) - 1)
    nearby_items = review.items(
        max(position - NEARBY_LABELS_BEFORE, 0), position + NEARBY_LABELS_AFTER + 1
    )
    return {
        "position": position,
        "size": len(review),
        "text": review.label_type.TEXT_COLUMN,
        "nearby": [_REVIEW_ITEM_KEYS.to_dict(item) for item in nearby_items],
        "counts": review.count_verdicts(),
        "notes": review.get_warning_messages(),
    }


def list_verdicts(workspace: Workspace, request: request_models.VerdictListRequest) -> JsonObject:
    """Returns a page of the reviewed labels, most recent first."""
    review = workspace.get_review(request.run)
    items = review.list_reviewed_items(request.page_size, request.start)
    return {
        "count": sum(review.count_verdicts().values()),
        "items": [_REVIEW_ITEM_KEYS.to_dict(item) for item in items],
    }


def save_verdict(workspace: Workspace, request: request_models.VerdictRequest) -> JsonObject:
    """Saves or undoes a verdict, and returns the updated label once the change is on disk."""
    review = workspace.get_review(request.run)
    match request.action:
        case "correct":
            duration = None
            if request.window is not None:
                video = review.get_item(request.qid).video
                duration = workspace.get_duration_seconds(video, request.run)
            item = review.confirm(
                request.qid,
                text=request.text,
                window=request.window,
                answer=request.answer,
                duration=duration,
                version=request.version,
            )
        case "accept":
            item = review.accept(
                request.qid, text=request.text, answer=request.answer, version=request.version
            )
        case "irrelevant":
            item = review.reject(request.qid, version=request.version)
        case "undo":
            item = review.undo(request.qid, version=request.version)
    return _REVIEW_ITEM_KEYS.to_dict(item)


def plan_retraining(workspace: Workspace, request: request_models.RunRequest) -> JsonObject:
    """Returns the verdict file with the retraining command or an error, or {} without verdicts."""
    review = workspace.get_review(request.run)
    verdicts_path = review.file()
    if verdicts_path is None:
        return {}
    try:
        plan = retraining(Path(review.run.path), verdicts_path)
    except UserError as error:
        return {"file": str(verdicts_path), "error": str(error)}
    return {
        "file": str(verdicts_path),
        "command": plan.command,
        "whole": plan.is_complete_command,
        "workdir": str(plan.workdir),
    }


def list_labels(workspace: Workspace, request: request_models.LabelListRequest) -> JsonObject:
    """Returns a page of a video's new labels, all of their windows, and a summary of each file.

    A summary has the file's label count and `prepare` command, or the error from reading it.
    """
    video_ids = [] if request.video is None else workspace.get_video_ids(request.video)
    video_directory = workspace.primary_directory or Path("VIDEOS")
    summaries: list[JsonObject] = []
    items: list[JsonObject] = []
    for label_type, label_file in workspace.labels.files_by_type.items():
        try:
            rows = label_file.read_rows()
        except (UserError, OSError) as error:
            summaries.append({"file": str(label_file.path), "error": str(error)})
            continue
        if rows:
            command = label_file.format_prepare_command(video_directory)
            summaries.append({"file": str(label_file.path), "count": len(rows), "command": command})
        items += [
            {**row, "kind": label_type} for row in reversed(rows) if row["video"] in video_ids
        ]
    windows = [
        (float(item["start"]), float(item["end"]))
        for item in items
        if item["start"] and item["end"]
    ]
    return {
        "count": len(items),
        "items": _select_page(items, request),
        "files": summaries,
        "windows": windows,
    }


def add_label(workspace: Workspace, request: request_models.NewLabelRequest) -> JsonObject:
    """Adds a moment or a question, and returns its qid. The label has the video's path ID."""
    path = workspace.resolve_video_path(request.video, request.run)
    duration = playback.get_video_reader(path).duration_seconds
    path_id, *video_aliases = workspace.get_video_ids(request.video)
    if request.question is not None:
        qid = workspace.labels.add_question(
            path_id,
            request.question,
            request.answer,
            wrong_answers=request.wrong_answers,
            evidence=request.window,
            duration=duration,
            video_aliases=video_aliases,
        )
    elif request.window is not None:
        qid = workspace.labels.add_moment(
            path_id, request.query, request.window, duration, video_aliases
        )
    else:
        raise UserError("`window` is required for a moment")
    return {"qid": qid}


def remove_label(workspace: Workspace, request: request_models.LabelRequest) -> JsonObject:
    """Removes a new label from its file."""
    workspace.labels.files_by_type[request.label_type].remove_label(request.qid)
    return {}


def restore_label(workspace: Workspace, request: request_models.LabelRequest) -> JsonObject:
    """Restores a label that `remove_label` removed."""
    workspace.labels.files_by_type[request.label_type].restore_label(request.qid)
    return {}


def list_predictions(
    workspace: Workspace, request: request_models.PredictionListRequest
) -> JsonObject:
    """Returns a page of a run's predictions, lowest score first, and the available filters."""
    splits = list_scored_splits(workspace.get_run(request.run))
    split = splits[0] if request.split is None else request.split
    mistakes = workspace.get_mistakes(request.run, split)
    page = mistakes.select(
        text=request.text,
        type=request.label_type,
        shortest=request.min_length,
        longest=request.max_length,
        start=request.start,
        count=request.page_size,
    )
    return {
        "splits": splits,
        "split": split,
        "metric": mistakes.primary_metric,
        "unit": mistakes.length_unit,
        "types": list(itertools.islice(mistakes.label_type_counts, MAX_LABEL_TYPES)),
        "count": page.total_count,
        "missing_count": page.missing_count,
        "mean": page.mean_score,
        "items": [_serialize_prediction(prediction) for prediction in page.predictions],
    }


def _select_page[T](items: list[T], request: request_models.PageRequest) -> list[T]:
    return items[request.start : request.start + request.page_size]


def _serialize_prediction(prediction: ScoredPrediction) -> JsonObject:
    tracks = [
        {
            "name": track.name,
            "style": track.style,
            "windows": track.windows,
            "text": track.text,
            "intensities": track.intensities,
        }
        for track in prediction.tracks
    ]
    return _SCORED_PREDICTION_KEYS.to_dict(prediction) | {"tracks": tracks}
