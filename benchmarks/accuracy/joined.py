"""Concatenates the videos of the Charades slice in groups of 20, about ten minutes each.

    python -m benchmarks.accuracy.joined CHARADES OUTPUT_DIRECTORY

It writes `train.jsonl`, `dev.jsonl` and `features/`, from the slice's `clip_b32` features, which
have one row per second. Identical sentences in one group become one query with several windows.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np

from core_jax.io.files import write_jsonl
from data_prep.annotations.durations import read_durations
from data_prep.label_readers import MOMENT_READER

GROUP_SIZE = 20


def concatenate_split(charades_directory: Path, split: str, output_directory: Path) -> None:
    """Writes the concatenated `split` of `charades_directory` to `output_directory`."""
    durations = read_durations(charades_directory / "videos.csv")
    annotations = MOMENT_READER.read_annotations(charades_directory / f"moments_{split}.txt", None)
    labels_by_video = annotations.group_by_video()
    video_ids = np.random.default_rng(0).permutation(sorted(labels_by_video))
    records = []
    for start_index in range(0, len(video_ids), GROUP_SIZE):
        group_features = []
        windows_by_query = defaultdict[str, list](list)
        row_count = 0
        for video_id in video_ids[start_index : start_index + GROUP_SIZE]:
            features = np.load(charades_directory / "clip_b32" / f"{video_id}.npy")
            for label in labels_by_video[video_id].values():
                fractions = np.minimum(np.array(label.ground_truth) / durations[video_id], 1)
                windows = row_count + fractions * len(features)
                windows_by_query[label.text] += windows.round(2).tolist()
            group_features.append(features)
            row_count += len(features)
        group_id = f"{split}{start_index}"
        np.save(output_directory / "features" / f"{group_id}.npy", np.concatenate(group_features))
        records += [
            {"vid": group_id, "duration": row_count, "query": query, "relevant_windows": windows}
            for query, windows in windows_by_query.items()
        ]
    write_jsonl(output_directory / f"{split}.jsonl", records)


def main() -> None:
    """Concatenates both splits."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("charades", type=Path, help="the directory of the Charades slice")
    parser.add_argument("output_directory", type=Path)
    args = parser.parse_args()
    (args.output_directory / "features").mkdir(parents=True)
    for split in ("train", "dev"):
        concatenate_split(args.charades, split, args.output_directory)


if __name__ == "__main__":
    main()
