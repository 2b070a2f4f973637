"""Randomized tests: in every layout, perfect predictions either score 100 or are refused."""

import csv
import itertools
import json
import random
from typing import NamedTuple

import numpy as np
import pyarrow.parquet
import pytest

from core_jax.errors import UserError
from data_prep.label_readers import QA_READER
from vidsift.scoring import score_files

DELIMITERS_BY_FORMAT = {"csv": ",", "semicolons.csv": ";", "tsv": "\t"}
FILE_FORMATS = [*DELIMITERS_BY_FORMAT, "json", "jsonl", "parquet"]


def write_rows(path_stem, file_format, rows):
    """Writes the dicts `rows` in one of `FILE_FORMATS`, and returns the file's path."""
    path = path_stem.with_suffix(f".{file_format}")
    if file_format == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif file_format == "json":
        path.write_text(json.dumps(rows))
    elif file_format == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        with path.open("w", newline="") as file:
            writer = csv.writer(file, delimiter=DELIMITERS_BY_FORMAT[file_format])
            writer.writerow(rows[0].keys())
            writer.writerows(map(encode_cell, row.values()) for row in rows)
    return path


def encode_cell(value):
    return json.dumps(value) if isinstance(value, list | dict) else value


# Multiple-choice questions.

LETTERS = "ABCDE"
OPTION_TEXTS = ["a dog", "the cat", "an owl", "two foxes", "A bee", "it's red", "no", "Vitamin C"]


class Question(NamedTuple):
    options: list[str]
    answer_index: int


def add_letters(options, template="{}. {}"):
    return [template.format(letter, option) for letter, option in zip(LETTERS, options)]


def make_column_layout(template, suffixes):
    """Returns a function that puts each option in a column, named by `template` and its suffix."""
    names = [template.format(suffix) for suffix in suffixes]
    return lambda options: dict(zip(names, options))


# Each function returns the columns of a row for a list of options.
OPTION_LAYOUTS = {
    "a0": make_column_layout("a{}", range(5)),
    "a1": make_column_layout("a{}", range(1, 6)),
    "Option 1": make_column_layout("Option {}", range(1, 6)),
    "A": make_column_layout("{}", LETTERS),
    "answer_a": make_column_layout("answer_{}", LETTERS.lower()),
    "Option (A)": make_column_layout("Option ({})", LETTERS),
    "list": lambda options: {"options": options},
    "lettered list": lambda options: {"options": add_letters(options)},
    "python": lambda options: {"candidates": repr(options)},
    "numpy": lambda options: {"options": str(np.array(add_letters(options)))},
    "keyed": lambda options: {"options": dict(zip(LETTERS, options))},
    "parallel": lambda options: {"choices": {"text": options, "label": [*LETTERS[: len(options)]]}},
    "objects": lambda options: {
        "choices": [{"choice_id": index, "choice": text} for index, text in enumerate(options)]
    },
    "bars": lambda options: {"options": " | ".join(options)},
    "semicolons": lambda options: {"options": "; ".join(options)},
    "lines": lambda options: {"options": "\n".join(add_letters(options))},
    "inline": lambda options: {"options": " ".join(add_letters(options, "({}) {}"))},
}
ZERO_BASED_LAYOUTS = ("a0", "objects")
ANSWER_FORMATS = {
    "text": lambda options, index: options[index],
    "letter": lambda options, index: LETTERS[index],
    "letter and text": lambda options, index: add_letters(options)[index],
    "index from 0": lambda options, index: index,
    "index from 1": lambda options, index: index + 1,
}


def write_questions(directory, questions, file_format, option_layout, answer_format):
    rows = [
        {
            "qid": 10 + index,
            "video": f"v{index}",
            "question": "what",
            **OPTION_LAYOUTS[option_layout](question.options),
            "answer": ANSWER_FORMATS[answer_format](*question),
        }
        for index, question in enumerate(questions)
    ]
    return write_rows(directory / "truth", file_format, rows)


def read_questions(path):
    labels = QA_READER.read_annotations(path).labels
    return [Question(list(label.options), label.options.index(label.answer)) for label in labels]


def write_perfect_answers(directory, questions, rng):
    """Writes the correct answers in a random answer format, file format and row order."""
    format_answer = rng.choice(list(ANSWER_FORMATS.values()))
    answers = {10 + index: format_answer(*question) for index, question in enumerate(questions)}
    file_format = rng.choice([*FILE_FORMATS, "keyed"])
    if file_format == "keyed":
        return write_rows(directory / "predictions", "jsonl", [answers])
    column_name = rng.choice(["prediction", "answer", "model_answer"])
    rows = [{"qid": qid, column_name: answer} for qid, answer in answers.items()]
    return write_rows(directory / "predictions", file_format, rng.sample(rows, len(rows)))


@pytest.mark.parametrize("option_layout", OPTION_LAYOUTS)
def test_score_is_100_for_unambiguous_choices(tmp_path, option_layout):
    rng = random.Random(option_layout)
    questions = [Question(rng.sample(OPTION_TEXTS, 4), index) for index in (2, 0, 3, 1, 0)]
    for file_format, answer_format in itertools.product(FILE_FORMATS, ANSWER_FORMATS):
        truth_path = write_questions(tmp_path, questions, file_format, option_layout, answer_format)
        assert read_questions(truth_path) == questions
        metrics = score_files("qa", truth_path, write_perfect_answers(tmp_path, questions, rng))
        assert (metrics["accuracy"], metrics["count"]) == (100, len(questions))


@pytest.mark.parametrize("option_layout", OPTION_LAYOUTS)
def test_score_is_100_or_refused_for_ambiguous_choices(tmp_path, option_layout):
    rng = random.Random(option_layout)
    scored_count = 0
    for _ in range(40):
        texts = rng.choice([OPTION_TEXTS, "01234", "12345", "0123456789", LETTERS])
        indices = rng.choice([range(4), range(3), range(1, 4), range(1, 3)])
        question_count = rng.choice([1, 2, 3, 8])
        questions = [
            Question(rng.sample(texts, 4), rng.choice(indices)) for _ in range(question_count)
        ]
        answer_format = rng.choice(list(ANSWER_FORMATS))
        if option_layout in ZERO_BASED_LAYOUTS and answer_format == "index from 1":
            continue  # Such a file contradicts its own numbering of the options.
        file_format = rng.choice(FILE_FORMATS)
        truth_path = write_questions(tmp_path, questions, file_format, option_layout, answer_format)
        try:
            assert read_questions(truth_path) == questions
            metrics = score_files("qa", truth_path, write_perfect_answers(tmp_path, questions, rng))
        except UserError as error:
            assert "--column" in str(error)
        else:
            assert (metrics["accuracy"], metrics["count"]) == (100, question_count)
            scored_count += 1
    assert scored_count >= 5


# Moments.


class Event(NamedTuple):
    video: str
    duration: int
    start: float
    end: float


def format_timecode(seconds):
    return f"{int(seconds // 60)}:{seconds % 60:04.1f}"


def format_decimal_comma(seconds):
    return str(seconds).replace(".", ",")


# Each function returns the columns of a row for (video duration, start, end).
TIME_LAYOUTS = {
    "boundaries": lambda duration, start, end: {"start": start, "end": end},
    "duration": lambda duration, start, end: {
        "Start (s)": start,
        "End (s)": end,
        "video_duration": duration,
    },
    "length": lambda duration, start, end: {"start": start, "end": end, "duration": end - start},
    "timecode": lambda duration, start, end: {
        "start_time": format_timecode(start),
        "end_time": format_timecode(end),
    },
    "commas": lambda duration, start, end: {
        "from": format_decimal_comma(start),
        "to": format_decimal_comma(end),
    },
    "window": lambda duration, start, end: {"timestamp": [start, end]},
    "windows": lambda duration, start, end: {
        "relevant_windows": [[start, end]],
        "duration": duration,
    },
}
MOMENT_LAYOUTS = ["lines", "keyed", "keyed frames", *itertools.product(FILE_FORMATS, TIME_LAYOUTS)]
# Each function returns the number of units in a second, for a video duration.
UNIT_SCALES = {
    "fractions": lambda duration: 1 / duration,
    "percent": lambda duration: 100 / duration,
    "frames": lambda duration: 25,
    "milliseconds": lambda duration: 1000,
}


def make_events(rng):
    """Returns two events in each of six videos, with times that are multiples of 0.5 s."""
    max_duration = rng.choice([30, 90, 150, 3000])
    events = []
    for video in "abcdef":
        duration = rng.randint(max_duration // 2, max_duration)
        for _ in range(2):
            start, end = sorted(rng.sample(range(2 * duration + 1), 2))
            events.append(Event(video, duration, start / 2, end / 2))
    return events


def convert_unit(events, unit):
    converted_events = []
    for event in events:
        scale = UNIT_SCALES[unit](event.duration)
        converted_events.append(event._replace(start=event.start * scale, end=event.end * scale))
    return converted_events


def write_keyed_moments(directory, events, in_frames):
    """Writes TACoS's layout if `in_frames`, or else ActivityNet's, and returns the path."""
    fps = 30 if in_frames else 1
    entries = {}
    for event in events:
        if in_frames:
            length = {"fps": fps, "num_frames": fps * event.duration}
        else:
            length = {"duration": event.duration}
        entry = entries.setdefault(event.video, {**length, "timestamps": [], "sentences": []})
        entry["timestamps"].append([fps * event.start, fps * event.end])
        entry["sentences"].append("text")
    return write_rows(directory / "truth", "jsonl", [entries])


def write_moments(directory, events, layout, rng):
    """Writes `events` in one of `MOMENT_LAYOUTS`, and returns the path and each event's qid."""
    qids = list(range(len(events)))
    if layout == "lines":
        path = directory / "truth.txt"
        lines = [f"{event.video} {event.start} {event.end}##text\n" for event in events]
        path.write_text("".join(lines))
        return path, qids
    if layout in ("keyed", "keyed frames"):
        return write_keyed_moments(directory, events, in_frames=layout == "keyed frames"), qids

    file_format, time_layout = layout
    qid_scheme = rng.choice(["none", "from 1", "duplicate row", "within each video"])
    if qid_scheme == "within each video":
        qids = [qid % 2 for qid in qids]
    elif qid_scheme != "none":
        qids = [qid + 1 for qid in qids]
    rows = []
    for qid, event in zip(qids, events):
        times = TIME_LAYOUTS[time_layout](event.duration, event.start, event.end)
        row = {"vid": event.video, "query": f"text {qid}", **times}
        rows.append(row if qid_scheme == "none" else row | {"qid": qid})
    if qid_scheme == "duplicate row":
        rows.insert(3, rows[2])
    return write_rows(directory / "truth", file_format, rows), qids


def score_moments(directory, true_events, predicted_events, layout, rng):
    truth_path, qids = write_moments(directory, true_events, layout, rng)
    rows = [
        {"qid": qid, "vid": event.video, "pred_relevant_windows": [[event.start, event.end, 1.0]]}
        for qid, event in zip(qids, predicted_events)
    ]
    predictions_path = write_rows(directory / "predictions", rng.choice(FILE_FORMATS), rows)
    return score_files("moments", truth_path, predictions_path)


def test_score_is_100_for_moments_in_seconds(tmp_path):
    rng = random.Random(0)
    for layout in MOMENT_LAYOUTS:
        events = make_events(rng)
        metrics = score_moments(tmp_path, events, events, layout, rng)
        assert (metrics["mIoU"], metrics["count"]) == (pytest.approx(100), 12)


@pytest.mark.parametrize("unit", UNIT_SCALES)
def test_score_refuses_predictions_in_another_unit(tmp_path, unit):
    rng = random.Random(unit)
    for layout in MOMENT_LAYOUTS:
        events = make_events(rng)
        with pytest.raises(UserError, match=r"in seconds.*--column prediction="):
            score_moments(tmp_path, events, convert_unit(events, unit), layout, rng)


@pytest.mark.parametrize("unit", UNIT_SCALES)
def test_score_refuses_truth_in_another_unit(tmp_path, unit):
    rng = random.Random(unit)
    layouts = ["lines", "keyed", ("csv", "duration"), ("jsonl", "windows"), ("tsv", "boundaries")]
    for layout in layouts:
        events = make_events(rng)
        with pytest.raises(UserError, match="in seconds"):
            score_moments(tmp_path, convert_unit(events, unit), events, layout, rng)
