"""Videos, runs, a loopback server and an HTTP client for the tests of `vidsift serve`."""

import contextlib
import csv
import http.client
import json
import shlex
import threading
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np

from core_jax.audit import Audit, build_audit_rows, write_audit
from core_jax.label_noise.review import apply_review
from tests.helpers import written_runs
from tests.helpers.tiny_media import write_video
from vidsift.commands.train import parse_config_overrides
from vidsift.config import load_config
from vidsift.runs.directory import RunDirectory
from vidsift.serve.retraining import retraining
from vidsift.serve.reviewing import Review
from vidsift.serve.server import AppServer
from vidsift.serve.workspace import Workspace

HTML_INJECTION_TEXT = '<img src=x onerror="document.title=1"> & "é", =1'
INITIAL_GRAY_LEVEL = 20
GRAY_LEVELS_PER_SECOND = 4
FRAMES_PER_SECOND = 4


class HttpResponse(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str


def write_brightness_ramp_video(
    path, seconds=written_runs.VIDEO_DURATION_SECONDS, start=0, **options
):
    """Writes a video whose gray level increases linearly with time, so a frame reveals its time.

    The first frame is at `start` seconds. `options` are passed to `write_video`.
    """

    def render_frame(time):
        return np.full((32, 48, 3), INITIAL_GRAY_LEVEL + GRAY_LEVELS_PER_SECOND * time, np.uint8)

    path.parent.mkdir(parents=True, exist_ok=True)
    codec = "libx264" if path.suffix == ".mp4" else "mpeg4"
    times = start + np.arange(seconds * FRAMES_PER_SECOND) / FRAMES_PER_SECOND
    return write_video(path, times, FRAMES_PER_SECOND, render_frame, codec, **options)


def make_moved_window_columns(label):
    """Returns audit columns that move a window starting at 0 s to 1-5 s, and keep any other."""
    [(start, end)] = label.windows
    new_start, new_end = (1.0, 5.0) if start == 0 else (start, end)
    return {"start": start, "end": end, "new_start": new_start, "new_end": new_end}


def make_audit_rows(labels, make_columns=make_moved_window_columns, verdicts=None):
    """Returns the rows that training would write, with noise scores that decrease along `labels`.

    `make_columns` returns a label's task-specific columns. `verdicts` are those of the training.
    """
    audit = Audit(-np.arange(len(labels), dtype=float), ["kept"] * len(labels))
    columns = [make_columns(label) for label in labels]
    trained_mask = np.ones(len(labels), bool)
    return build_audit_rows(audit, labels, columns, trained_mask, verdicts or {})


def replace_audit(run, labels, make_columns=make_moved_window_columns, verdicts=None):
    """Overwrites the audit of `run` with the result of `make_audit_rows`."""
    run_directory = RunDirectory(run)
    rows = make_audit_rows(labels, make_columns, verdicts)
    write_audit(run_directory.audit_csv_path, run_directory.audit_jsonl_path, rows)


def write_moment_run(directory, video_directory=None, text="a door opens"):
    """Writes the run `moments` and its dataset `moment-data`, and returns the run's path.

    It has 10 training labels on the videos a0 to a4, and predicts 0-4 s for all 10 on b0 to b4.
    """
    train_labels = written_runs.make_moment_labels("a", text)
    test_labels = written_runs.make_moment_labels("b", text)
    dataset_path = written_runs.write_random_dataset(
        directory / "moment-data", video_directory, train=train_labels, test=test_labels
    )
    config = load_config("moments:recorrect", {"data": dataset_path, "epochs": 7})
    run = directory / "moments"
    written_runs.write_finished_run(config, run, lambda _: (0, 4), make_audit_rows(train_labels))
    return run


def write_qa_run(directory):
    """Writes the run `qa` and its dataset `qa-data`, and returns the run's path.

    It has 20 training questions on the videos a0 to a4, of which it relabels a0.2 as "no". It
    answers "yes" to all 20 on b0 to b4.
    """

    def make_answer_columns(pair):
        return {"answer": pair.answer, "new_answer": "no" if pair.qid == "a0.2" else ""}

    train_labels = written_runs.make_qa_labels("a")
    test_labels = written_runs.make_qa_labels("b")
    dataset_path = written_runs.write_random_dataset(
        directory / "qa-data", train=train_labels, test=test_labels
    )
    config = load_config("qa:sift", {"data": dataset_path})
    run = directory / "qa"
    audit_rows = make_audit_rows(train_labels, make_answer_columns)
    written_runs.write_finished_run(config, run, lambda _: "yes", audit_rows)
    return run


def write_retrained_run(run, labels):
    """Writes the run that the retraining command of the moment run `run` would produce."""
    plan = retraining(run, Review(run).file())
    override_flags = shlex.split(plan.command)[3:-1]
    config = load_config("moments:recorrect", parse_config_overrides(override_flags))
    reviewed_labels, verdicts = apply_review(labels, config.labels.review, {})
    audit_rows = make_audit_rows(reviewed_labels, verdicts=verdicts)
    written_runs.write_finished_run(config, plan.workdir, lambda _: (0, 4), audit_rows)
    return plan.workdir


def apply_verdicts(review, labels):
    """Returns `labels` by qid, as training would see them with the verdicts of `review`."""
    reviewed_labels, _ = apply_review(labels, review.file(), {})
    return {str(label.qid): label for label in reviewed_labels}


def read_csv_by_qid(path):
    """Returns the non-empty cells of each row of a CSV file, by qid."""
    with path.open(encoding="utf-8-sig") as file:
        return {
            row["qid"]: {column: cell for column, cell in row.items() if cell}
            for row in csv.DictReader(file)
        }


def raise_disk_full(_descriptor):
    """A replacement for `os.fsync` that fails as on a full disk."""
    raise OSError(28, "No space left on device")


@contextlib.contextmanager
def run_test_server(*arguments, **options):
    """Serves `Workspace(*arguments, **options)` in a thread, and yields its URL with the token."""
    server = AppServer(Workspace(*arguments, **options), port=0)
    thread = threading.Thread(target=server.serve_requests)
    thread.start()
    try:
        yield server.url
    finally:
        server.request_shutdown()
        thread.join()


def send_request(server_url, path, body=None, *, include_token=True, headers=None):
    """Sends a GET request, or a POST request if there is a `body`. A dict is sent as JSON."""
    url_parts = urlsplit(server_url)
    if include_token:
        separator = "&" if "?" in path else "?"
        path += separator + url_parts.query
    if isinstance(body, dict):
        body = json.dumps(body)
    connection = http.client.HTTPConnection(url_parts.hostname, url_parts.port, timeout=30)
    with contextlib.closing(connection):
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        text = response.read().decode(errors="replace")
    return HttpResponse(response.status, response.headers, text)


def build_rejection_request(server_url, position):
    """Returns the /api/verdict body that rejects the label at `position` of the run `moments`."""
    response = send_request(server_url, f"/api/review?run=moments&position={position}")
    [item] = (item for item in json.loads(response.text)["nearby"] if item["position"] == position)
    return {
        "run": "moments",
        "action": "irrelevant",
        "qid": item["qid"],
        "version": item["version"],
    }
