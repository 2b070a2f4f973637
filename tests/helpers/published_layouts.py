"""Writes small synthetic datasets in the file layout of each public benchmark.

Every video lasts 16 s and shows one of four objects from 4 s to 10 s. Its features encode that
object, so a model can learn the moment, the highlights and the answer to "what appears?".
`write_NAME_layout` writes the files that the manual's commands for the benchmark NAME read.
"""

import json
from typing import NamedTuple

import h5py
import numpy as np

from core_jax.io.files import write_jsonl
from core_jax.io.tables import write_table

OBJECT_NAMES = ["cat", "dog", "owl", "fox"]
VIDEOS_PER_SPLIT = 8
VIDEO_DURATION_SECONDS = 16
FEATURE_ROW_COUNT = 8
FEATURE_WIDTH = 6
EVENT_ROWS = [2, 3, 4]  # The feature rows from 4 s to 10 s.
PEAK_ROW = 3  # The row with the highest rating in QVHighlights.
BACKGROUND_COLUMN = 4
PEAK_COLUMN = 5


class SyntheticVideo(NamedTuple):
    video_id: str
    object_name: str
    features: np.ndarray


def generate_videos(split_index, id_template="v{}"):
    """Yields the videos of one split. Their numbers fill `id_template`, and differ by split."""
    first_number = VIDEOS_PER_SPLIT * split_index + 1
    for number in range(first_number, first_number + VIDEOS_PER_SPLIT):
        object_index = number % len(OBJECT_NAMES)
        noise = np.random.default_rng(number).normal(0, 0.02, (FEATURE_ROW_COUNT, FEATURE_WIDTH))
        # Each row is one-hot for the object or the background, and the peak has a second 1.
        columns = np.full(FEATURE_ROW_COUNT, BACKGROUND_COLUMN)
        columns[EVENT_ROWS] = object_index
        features = (np.eye(FEATURE_WIDTH)[columns] + noise).astype(np.float32)
        features[PEAK_ROW, PEAK_COLUMN] += 1
        yield SyntheticVideo(id_template.format(number), OBJECT_NAMES[object_index], features)


def write_charades_sta_layout(directory):
    _write_feature_files(directory / "i3d", split_count=2)
    for split_index, split in enumerate(("train", "test")):
        videos = list(generate_videos(split_index))
        lines = [f"{video.video_id} 4.0 10.0##a {video.object_name} appears.\n" for video in videos]
        (directory / f"charades_sta_{split}.txt").write_text("".join(lines))
        rows = [(video.video_id, "Kitchen", VIDEO_DURATION_SECONDS) for video in videos]
        write_table(directory / f"Charades_v1_{split}.csv", ("id", "scene", "length"), rows)


def write_activitynet_layout(directory):
    _write_video_keyed_layout(
        directory,
        splits=("train", "val_1", "val_2"),
        features_filename="sub_activitynet_v1-3.c3d.hdf5",
        id_template="v_{}",
        array_template="{}/c3d_features",
        time_fields={"duration": VIDEO_DURATION_SECONDS, "timestamps": [[4, 10]]},
    )


def write_tacos_layout(directory):
    fps = 30
    _write_video_keyed_layout(
        directory,
        splits=("train", "val", "test"),
        features_filename="tall_c3d_features.hdf5",
        id_template="s{}-d21.avi",
        array_template="{}",
        time_fields={
            "fps": fps,
            "num_frames": fps * VIDEO_DURATION_SECONDS,
            "timestamps": [[4 * fps, 10 * fps]],
        },
    )


def write_qvhighlights_layout(directory):
    id_template = "x{}_60.0_210.0"
    for stream in ("clip_features", "slowfast_features"):
        _write_feature_files(directory / stream, 3, id_template, array_name="features")
    text_directory = directory / "clip_text_features"
    text_directory.mkdir()
    for split_index, split in enumerate(("train_release", "val_release", "test_with_gt")):
        rows = []
        for qid, video in enumerate(generate_videos(split_index, id_template), 100 * split_index):
            rows.append(
                {
                    "qid": qid,
                    "query": f"A {video.object_name}.",
                    "duration": VIDEO_DURATION_SECONDS,
                    "vid": video.video_id,
                    "relevant_windows": [[4, 10]],
                    "relevant_clip_ids": EVENT_ROWS,
                    "saliency_scores": [[2, 1, 2], [4, 4, 4], [2, 2, 2]],
                }
            )
            # One-hot vectors for the tokens "A" and the object.
            tokens = np.eye(5)[[4, OBJECT_NAMES.index(video.object_name)]]
            path = text_directory / f"qid{qid}"
            np.savez(path, last_hidden_state=tokens, pooler_output=tokens[1])
        write_jsonl(directory / f"highlight_{split}.jsonl", rows)


def write_youtube_layout(directory):
    matches = [int(row in EVENT_ROWS) for row in range(FEATURE_ROW_COUNT)]
    ratings = [[match] for match in matches]
    _write_lighthouse_layout(directory, "youtube_highlight", label=ratings, match=matches)


def write_tvsum_layout(directory):
    rater_count = 20
    scores = [4.0 if row in EVENT_ROWS else 1.0 for row in range(FEATURE_ROW_COUNT)]
    _write_lighthouse_layout(directory, "tvsum", label=[[score] * rater_count for score in scores])


def write_msvd_qa_layout(directory):
    _write_open_ended_qa_layout(directory, "vid{}")


def write_msrvtt_qa_layout(directory):
    _write_open_ended_qa_layout(directory, "video{}", category_id=14)


def write_next_qa_layout(directory):
    _write_next_layout(directory, is_grounded=False)


def write_next_gqa_layout(directory):
    _write_next_layout(directory, is_grounded=True)


def _write_feature_files(directory, split_count, id_template="v{}", array_name=None):
    """Writes a file for each video: `.npz` if there is an `array_name`, or else `.npy`."""
    directory.mkdir()
    for split_index in range(split_count):
        for video in generate_videos(split_index, id_template):
            if array_name:
                np.savez(directory / video.video_id, **{array_name: video.features})
            else:
                np.save(directory / video.video_id, video.features)


def _write_video_keyed_layout(
    directory, splits, features_filename, id_template, array_template, time_fields
):
    """Writes one HDF5 file of features, and a JSON file for each split that is keyed by video."""
    with h5py.File(directory / features_filename, "w") as features_file:
        for split_index, split in enumerate(splits):
            entries = {}
            for video in generate_videos(split_index, id_template):
                features_file[array_template.format(video.video_id)] = video.features
                sentence = f" A {video.object_name} appears."
                entries[video.video_id] = {**time_fields, "sentences": [sentence]}
            (directory / f"{split}.json").write_text(json.dumps(entries))


def _write_lighthouse_layout(directory, filename_prefix, **rating_fields):
    for stream in ("clip", "slowfast"):
        _write_feature_files(directory / stream, split_count=2, array_name="features")
    for split_index, split in enumerate(("train", "val")):
        rows = [
            {
                "qid": video.video_id,
                "query": video.object_name,
                "duration": VIDEO_DURATION_SECONDS,
                "vid": video.video_id,
                "domain": video.object_name,
                "relevant_clip_ids": None,
                "relevant_windows": None,
                **rating_fields,
            }
            for video in generate_videos(split_index)
        ]
        write_jsonl(directory / f"{filename_prefix}_{split}_release.jsonl", rows)


def _write_open_ended_qa_layout(directory, feature_id_template, **extra_fields):
    """Writes questions whose video ids are the numbers in the names of the feature files."""
    _write_feature_files(directory / "features", 3, feature_id_template)
    for split_index, split in enumerate(("train", "val", "test")):
        rows = [
            {
                "answer": video.object_name,
                "id": int(video.video_id),
                "question": "what appears?",
                "video_id": int(video.video_id),
                **extra_fields,
            }
            for video in generate_videos(split_index, "{}")
        ]
        (directory / f"{split}_qa.json").write_text(json.dumps(rows))


def _write_next_layout(directory, is_grounded):
    """Writes NExT-QA, whose answers are indices, or NExT-GQA, which has texts and evidence."""
    (directory / "vid_feat").mkdir()
    video_column = "video_id" if is_grounded else "video"
    header = [video_column, "frame_count", "width", "height", "question", "answer", "qid", "type"]
    header += ["a0", "a1", "a2", "a3", "a4"]
    options = [*OBJECT_NAMES, "bee"]
    question_types = ["CW", "TN", "DO", "CH"] * 2
    for split_index, split in enumerate(("train", "val", "test")):
        video_ids, object_names, features = zip(*generate_videos(split_index, "40100693{}"))
        with h5py.File(directory / "vid_feat" / f"app_mot_{split}.h5", "w") as features_file:
            features_file["ids"] = np.array(video_ids, np.int64)
            features_file["feat"] = np.stack(features)
        answers = object_names if is_grounded else map(OBJECT_NAMES.index, object_names)
        rows = [
            (video_id, 480, 640, 480, "what appears", answer, 1, question_type, *options)
            for video_id, answer, question_type in zip(video_ids, answers, question_types)
        ]
        write_table(directory / f"{split}.csv", header, rows)
        if is_grounded and split != "train":
            entry = {
                "duration": VIDEO_DURATION_SECONDS,
                "location": {"1": [[4.0, 10.0]]},
                "fps": 30,
            }
            entries = dict.fromkeys(video_ids, entry)
            (directory / f"gsub_{split}.json").write_text(json.dumps(entries))
