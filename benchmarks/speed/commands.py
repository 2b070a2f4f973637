"""Times each vidsift command in a new process: `python -m benchmarks.speed.commands`.

The inputs are synthetic, at 0.1, 1 and 10 times the size of the Charades slice. The compilation
cache is kept between the sizes, as it is for a user. `harvest` and `label` use a local mock server.
"""

import argparse
import multiprocessing
import shlex
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common.mock_servers import run_mock_server
from benchmarks.common.processes import measure_process
from benchmarks.common.sample_video import write_sample_video, write_truncated_copies
from core_jax.io.tables import write_table
from data_prep.encoders.names import DEFAULT_VIDEO_ENCODER
from vidsift.demo import synthetic_videos

DEFAULT_SCALES = (0.1, 1, 10)
# The sizes at scale 1.
SPLIT_VIDEO_COUNTS = {"train": 820, "test": 230}
SEARCH_VIDEO_SECONDS = 30  # The video that `find` encodes with the default encoder.
VIDEO_FILE_COUNT = 20  # The inputs of `harvest`, `label` and `prepare --videos`.
FIND_CALL_COUNT = 100

VIDEO_FPS = 25
MIN_FRAME_COUNT = 8 * VIDEO_FPS
FIND_SCRIPT = (
    "import sys, vidsift\n"
    "model = vidsift.load('span')\n"
    "video = model.encode('features/test0.npy', 16)\n"
    "for index in range(int(sys.argv[1])): model.find(video, f'a red ball, take {index}')"
)
FEATURE_FLAGS = "--features features --durations durations.csv"
CONFIGS_BY_WORKDIR = {
    "span": "moments",
    "recorrect": "moments:recorrect",
    "sift": "moments:sift",
    "attend": "qa",
    "self_paced": "qa:self_paced",
    "qa_sift": "qa:sift",
}
# The arguments of `vidsift`, by benchmark name. Later commands read the outputs of earlier ones.
COMMANDS = {
    "--help": "--help",
    "questions": "questions descriptions.csv --out generated.csv",
    "moments": f"moments descriptions.csv {FEATURE_FLAGS} --min-match 0 "
    f"--encoder {DEFAULT_VIDEO_ENCODER} --out aligned.jsonl",
    "harvest": "harvest --urls urls.txt --out web",
    "harvest --workers 1": "harvest --urls urls.txt --out web_serial --workers 1",
    "label": "label videos --out labeled.jsonl --endpoint SERVER_URL/v1 --model any",
    "prepare --videos": "prepare moments --split train=labeled.jsonl --videos videos "
    "--encoder pixels --cache cache --out video_dataset",
    **{
        f"prepare {task}": f"prepare {task} --split train={task}_train.csv test={task}_test.csv "
        f"{FEATURE_FLAGS} --out {task}"
        for task in ("moments", "qa")
    },
    **{
        f"train {spec}": f"train --config={spec} --config.data={spec.split(':')[0]} "
        f"--config.epochs=2 --workdir={workdir}"
        for workdir, spec in CONFIGS_BY_WORKDIR.items()
    },
    "evaluate": "evaluate span",
    "score moments": "score moments moments_test.csv span/predictions/test.jsonl",
    "score qa": "score qa qa_test.csv attend/predictions/test.jsonl",
    "score qa --no-wups": "score qa qa_test.csv attend/predictions/test.jsonl --no-wups",
    "report run": "report qa_sift",
    "report dataset": "report qa",
    "sweep": "sweep --config=methods --data=moments --seeds 0 --config.epochs=1 --workdir=sweep",
    "report sweep": "report sweep",
    "find": "find search.mp4 'a red car' --cache cache",
    "find again": "find search.mp4 'a blue car' --cache cache",
    "find --run": "find features/test0.npy 'a red ball' --run span --duration 16",
    "ask": "ask features/test0.npy 'is anything red' --run attend",
}


def write_inputs(directory: Path, scale: float) -> None:
    """Writes all input files to `directory`, at `scale` times the size of the Charades slice."""
    _write_features_and_labels(directory, scale)
    _write_videos(directory, scale)


def _write_features_and_labels(directory: Path, scale: float) -> None:
    """Writes random features, and the tables of moments, questions, durations and descriptions."""
    rng = np.random.default_rng(0)
    (directory / "features").mkdir(parents=True)
    duration_rows = []
    description_rows = []
    for split, video_count in SPLIT_VIDEO_COUNTS.items():
        moment_rows = []
        qa_rows = []
        for video_index in range(round(video_count * scale)):
            video_id = f"{split}{video_index}"
            events = synthetic_videos.sample_scene(rng)
            features = rng.standard_normal((128, 768), np.float32).astype(np.float16)
            np.save(directory / "features" / video_id, features)
            duration_rows.append((video_id, synthetic_videos.VIDEO_DURATION_SECONDS))
            moment_rows += synthetic_videos.make_moment_rows(video_id, events, rng)
            for _ in range(2):
                qa_rows += synthetic_videos.make_qa_rows(video_id, events, rng)
            for event in events:
                description = f"A man puts a {event.color} {event.shape} on a box."
                description_rows.append((video_id, description))
        moments_path = directory / f"moments_{split}.csv"
        write_table(moments_path, synthetic_videos.MOMENT_COLUMNS, moment_rows)
        write_table(directory / f"qa_{split}.csv", synthetic_videos.QA_COLUMNS, qa_rows)
    write_table(directory / "durations.csv", ("video", "duration"), duration_rows)
    write_table(directory / "descriptions.csv", ("video", "description"), description_rows)


def _write_videos(directory: Path, scale: float) -> None:
    """Writes the video that `find` searches, and the videos and web pages for `harvest`."""
    write_sample_video(directory / "search.mp4", SEARCH_VIDEO_SECONDS * scale, fps=VIDEO_FPS)
    video_count = max(round(VIDEO_FILE_COUNT * scale), 1)
    frame_counts = range(MIN_FRAME_COUNT, MIN_FRAME_COUNT + video_count)
    source_seconds = frame_counts.stop / VIDEO_FPS
    source_path = write_sample_video(directory / "source.mp4", source_seconds, fps=VIDEO_FPS)
    for path in write_truncated_copies(source_path, directory / "videos", frame_counts):
        page_html = f'<title>A video</title><video src="{path.name}"></video>'
        path.with_suffix(".html").write_text(page_html)


def write_url_list(directory: Path, server_url: str) -> None:
    """Writes urls.txt, which lists the pages in `directory` as served at `server_url`."""
    page_paths = directory.glob("videos/*.html")
    lines = [f"{server_url}/{directory.name}/videos/{path.name}\n" for path in page_paths]
    (directory / "urls.txt").write_text("".join(lines))


def build_arguments(name: str, scale: float, server_url: str) -> list[str]:
    """Returns Python's arguments for the benchmark `name` at `scale`, using `server_url`."""
    if name == "Model.find":
        return ["-c", FIND_SCRIPT, f"{FIND_CALL_COUNT * scale:.0f}"]
    return ["-m", "vidsift", *shlex.split(COMMANDS[name].replace("SERVER_URL", server_url))]


def main() -> None:
    """Prints one line for each command, with its time and peak memory at each scale."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", default=[*COMMANDS, "Model.find"])
    parser.add_argument("--scales", type=float, nargs="+", default=DEFAULT_SCALES)
    parser.add_argument(
        "--keep",
        type=Path,
        help="a directory that keeps inputs and outputs, so that later commands can run separately",
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = args.keep or Path(temporary_directory)
        directories = {scale: root / str(scale) for scale in args.scales}
        # A subprocess inherits its parent's peak memory, so a worker generates the inputs.
        with multiprocessing.Pool(1) as pool:
            for scale, directory in directories.items():
                if not directory.exists():
                    pool.apply(write_inputs, (directory, scale))
        with run_mock_server(root) as server_url:
            for directory in directories.values():
                write_url_list(directory, server_url)
            for name in args.commands:
                usages = [
                    measure_process(build_arguments(name, scale, server_url), directory)
                    for scale, directory in directories.items()
                ]
                print(name, *usages, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
