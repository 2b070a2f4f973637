"""Measures how well `match` separates true queries from absent ones, on raw Charades videos.

    python -m benchmarks.accuracy.absent VIDEOS ANNOTATIONS [ANNOTATIONS ...] [--run DIRECTORY]

The absent queries are model-written and were not used for tuning. Each is tested on every video.
"""

import argparse
import json
from pathlib import Path

import numpy as np

import vidsift
from data_prep.label_readers import MOMENT_READER
from data_prep.video.discovery import list_videos

MATCH_THRESHOLD = 0.5
# By group: events that could occur in Charades' home videos, and events in other settings.
ABSENT_QUERIES = {
    "absent, at home": [
        "a person plays the violin",
        "a person does a handstand",
        "a person decorates a christmas tree",
        "a person bathes a baby",
        "a person strokes a cat",
        "a person pumps up a bicycle tyre",
        "a person paints their nails",
        "a person grills sausages",
        "a person punches a punching bag",
        "a person mends a leaking pipe",
        "a person does a jigsaw puzzle",
        "a person spins a hula hoop",
        "a person arranges flowers in a vase",
        "a person throws darts",
        "a person drills a hole in the wall",
        "a person puts on a helmet",
        "a person rolls out pastry",
        "a person plays table tennis",
        "two people kiss",
        "a person counts banknotes",
    ],
    "absent, elsewhere": [
        "an elephant sprays water",
        "a hot-air balloon rises",
        "a man shovels snow",
        "a yellow taxi at night",
        "a sheep jumps a fence",
        "a ship enters a harbour",
        "a woman rides a scooter",
        "lightning strikes a tower",
        "a watermelon is sliced",
        "a baseball batter hits the ball",
        "a parachutist lands",
        "a snake on a rock",
        "an ambulance with flashing lights",
        "ballet dancers on stage",
        "a waiter serves wine",
        "a lighthouse",
        "a potter shapes clay",
        "ducks on a pond",
        "a man welds metal",
        "a roller coaster",
    ],
}


def evaluate_queries(
    model: vidsift.Model, video_directory: Path, annotation_paths: list[Path]
) -> dict[str, list[bool]]:
    """Returns, by query group, whether `match` classifies each (video, query) pair correctly.

    Args:
        model: The model to evaluate.
        video_directory: The video files.
        annotation_paths: Moment labels. Those of the videos form the group "true".
    """
    videos = {name: model.encode(path) for name, path in list_videos(video_directory).items()}
    labels = []
    for path in annotation_paths:
        labels += MOMENT_READER.read_annotations(path, None).labels
    is_correct = {
        "true": [
            model.match(videos[label.video], label.text) > MATCH_THRESHOLD
            for label in labels
            if label.video in videos
        ]
    }
    for group, queries in ABSENT_QUERIES.items():
        is_correct[group] = [
            model.match(video, query) < MATCH_THRESHOLD
            for query in queries
            for video in videos.values()
        ]
    return is_correct


def main() -> None:
    """Prints one JSON line for each query group, with its accuracy in percent under "right"."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", type=Path)
    parser.add_argument("annotations", type=Path, nargs="+")
    parser.add_argument("--run")
    args = parser.parse_args()
    results = evaluate_queries(vidsift.load(args.run), args.videos, args.annotations)
    for group, is_correct in results.items():
        accuracy = round(100 * np.mean(is_correct), 1)
        print(json.dumps({"queries": group, "count": len(is_correct), "right": accuracy}))


if __name__ == "__main__":
    main()
