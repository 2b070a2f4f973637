"""Multiple-choice and grounded QA from annotation files to answers.

Each video shows one object and then another. A frame's feature is its object's one-hot vector.
"""

import csv
import json

import numpy as np
import pytest

import vidsift
from core_jax.dataset import Dataset
from core_jax.errors import UserError
from core_jax.io.tables import write_table
from tests.helpers.tiny_runs import (
    OBJECT_NAMES,
    prepare_modified_dataset,
    read_test_predictions,
    train_tiny_run,
)
from vidsift.cli import main
from vidsift.report import report
from vidsift.scoring import score_files

TRAINING_OVERRIDES = {"epochs": 25, "model__dropout": 0.0, "model__input_dropout": 0.0}
QUESTION = "what is seen"
COLUMNS = ["video", "qid", "question", "answer", "start", "end", "a0", "a1", "a2", "a3"]
NEVER_VISIBLE_OPTIONS = ["bee", "an old bat"]


def make_video_rows(feature_path, rng, reverse_options, has_evidence):
    """Returns a row for each of a video's two objects, with one to three wrong options."""
    frame_objects = np.load(feature_path).argmax(axis=1)
    absent_names = [name for index, name in enumerate(OBJECT_NAMES) if index not in frame_objects]
    rows = []
    for qid, object_index in enumerate([frame_objects[0], frame_objects[-1]]):
        wrong_options = rng.permutation(absent_names + NEVER_VISIBLE_OPTIONS)[: rng.integers(1, 4)]
        options = rng.permutation([OBJECT_NAMES[object_index], *wrong_options]).tolist()
        if reverse_options:
            options.reverse()
        frame_indices = np.flatnonzero(frame_objects == object_index)
        evidence = [frame_indices[0], frame_indices[-1] + 1] if has_evidence else ["", ""]
        answer_index = options.index(OBJECT_NAMES[object_index])
        rows.append([feature_path.stem, qid, QUESTION, answer_index, *evidence, *options])
    return rows


def run_prepare(source_directory, output_directory, *split_flags):
    """Runs `vidsift prepare qa` on the features in `source_directory`."""
    flags = [
        f"--features={source_directory}/features",
        f"--durations={source_directory}/durations.csv",
        "--text-encoder=words",
        f"--out={output_directory}",
    ]
    assert main(["prepare", "qa", *split_flags, *flags]) == 0
    return output_directory


def prepare_choice_dataset(
    directory, source_directory, reverse_options=False, has_training_evidence=True
):
    """Writes `train.csv`, `test.csv` and the dataset `data` to `directory`, and returns `data`."""
    rng = np.random.default_rng(0)
    split_flags = []
    for split in ("train", "test"):
        has_evidence = has_training_evidence or split == "test"
        rows = []
        for feature_path in sorted((source_directory / "features").glob(f"{split}*")):
            rows += make_video_rows(feature_path, rng, reverse_options, has_evidence)
        write_table(directory / f"{split}.csv", COLUMNS, rows)
        split_flags.append(f"--split={split}={directory / split}.csv")
    return run_prepare(source_directory, directory / "data", *split_flags)


def encode_objects(model, path, object_indices):
    """Returns a video that shows each of `object_indices` for one second."""
    noise = np.random.default_rng(0).normal(size=(len(object_indices), 8))
    np.save(path, np.eye(8)[object_indices] + 0.05 * noise)
    return model.encode(path, len(object_indices))


def read_json(path):
    return json.loads(path.read_text())


def read_csv_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def score_test_split(project, predictions_path):
    return score_files("qa", project / "test.csv", predictions_path)


@pytest.fixture(scope="module")
def source_directory(datasets):
    """The features, the durations and the open questions of the tiny QA dataset."""
    return datasets["qa"].parent


@pytest.fixture(scope="module")
def project(source_directory, tmp_path_factory):
    """A directory with multiple-choice annotations, their dataset `data`, and a trained `run`."""
    directory = tmp_path_factory.mktemp("multiple_choice")
    dataset = prepare_choice_dataset(directory, source_directory)
    train_tiny_run("qa", dataset, directory / "run", **TRAINING_OVERRIDES)
    return directory


@pytest.fixture(scope="module")
def model(project):
    return vidsift.load(project / "run")


@pytest.fixture(scope="module")
def first_question(project, source_directory, model):
    """The first label of the test split, and its encoded video with that video's duration."""
    split = Dataset(project / "data").split("test")
    label = split.labels[0]
    duration = split.duration_seconds[0]
    video = model.encode(source_directory / f"features/{label.video}.npy", duration)
    return label, video, duration


def test_training_learns_answers_and_evidence(project):
    metrics = read_json(project / "run/metrics.json")["test"]
    assert metrics["accuracy"] > 90 > 2 * metrics["chance"]
    assert metrics["mIoU"] > 65


def test_training_metrics_equal_those_of_score(project):
    metrics = read_json(project / "run/metrics.json")["test"]
    rescored = score_test_split(project, project / "run/predictions/test.jsonl")
    assert "Acc@GQA" in rescored
    assert rescored == {name: metrics[name] for name in rescored}


def test_predicted_choice_indexes_original_options(project):
    labels = Dataset(project / "data").split("test").labels
    for label, record in zip(labels, read_test_predictions(project / "run"), strict=True):
        assert label.options[record["choice"]] == record["answer"]


@pytest.mark.parametrize("name", ["run", "data"])
def test_report_shows_evidence(project, name, tmp_path):
    report(project / name, tmp_path / "report.html")
    assert " s)</span>" in (tmp_path / "report.html").read_text()


def test_training_is_invariant_to_option_order(project, source_directory, tmp_path):
    dataset = prepare_choice_dataset(tmp_path, source_directory, reverse_options=True)
    train_tiny_run("qa", dataset, tmp_path / "run", **TRAINING_OVERRIDES)
    original_records = read_test_predictions(project / "run")
    reversed_records = read_test_predictions(tmp_path / "run")
    original_choices = [record.pop("choice") for record in original_records]
    reversed_choices = [record.pop("choice") for record in reversed_records]
    assert original_choices != reversed_choices
    assert original_records == reversed_records


def test_attention_supplies_evidence_without_training_windows(source_directory, tmp_path):
    dataset = prepare_choice_dataset(tmp_path, source_directory, has_training_evidence=False)
    metrics = train_tiny_run("qa", dataset, tmp_path / "run", **TRAINING_OVERRIDES | {"epochs": 60})
    assert metrics["test"]["mIoP"] > 65  # Predicting the whole video would score 50.


def test_training_learns_different_answers_for_clips_of_one_video(source_directory, tmp_path):
    def add_clip(row):
        duration = len(np.load(source_directory / f"features/{row['video']}.npy"))
        start = 0 if "first" in row["question"] else duration - 2
        return {"question": QUESTION, "clip_start": start, "clip_end": start + 2}

    dataset = prepare_modified_dataset(source_directory / "data", tmp_path, add_clip)
    metrics = train_tiny_run("qa", dataset, tmp_path / "run", **TRAINING_OVERRIDES)
    assert metrics["test"]["accuracy"] == 100  # With the whole video as input, the maximum is 50.


def test_ask_agrees_with_evaluation(project, model, first_question):
    label, video, _ = first_question
    record = read_test_predictions(project / "run")[0]
    answers = model.ask(video, label.text, label.options)
    best_answer = answers[0]
    text, probability = best_answer
    assert text == record["answer"]
    assert probability > 0.5
    assert best_answer.choice == record["choice"]
    assert best_answer.evidence == pytest.approx(record["pred_relevant_windows"][0], abs=1e-3)
    assert sorted(answer.answer for answer in answers) == sorted(label.options)


def test_ask_command_prints_evidence_only_with_duration(project, model, first_question, capsys):
    label, video, duration = first_question
    evidence = model.ask(video, label.text, label.options)[0].evidence
    arguments = ["ask", str(video.path), label.text, f"--run={project}/run"]
    arguments += ["--options", *label.options]
    assert main([*arguments, f"--duration={duration}"]) == 0
    assert f"from {evidence.start:.1f} to {evidence.end:.1f} s" in capsys.readouterr().out
    assert main([*arguments, "--json"]) == 0
    assert set(json.loads(capsys.readouterr().out)) == {"question", "answer", "choice", "answers"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "each needs its options"),
        (["cat"], "from 2 to"),
        (["cat", " cat"], "given twice"),
        ("cat dog", "a list"),
        (["zebra", "yak"], "knows none of the words"),
    ],
)
def test_ask_rejects_invalid_options(model, first_question, options, message):
    label, video, _ = first_question
    with pytest.raises(UserError, match=message):
        model.ask(video, label.text, options)


def test_ask_accepts_yes_and_no_as_unknown_words(model, tmp_path, caplog):
    video = encode_objects(model, tmp_path / "video.npy", [0] * 8)
    assert dict(model.ask(video, QUESTION, ["yes", "no"])) == {"yes": 0.5, "no": 0.5}
    assert "does not know the words of: yes | no" in caplog.text


def test_ask_finds_short_event_in_long_video(model, tmp_path):
    video = encode_objects(model, tmp_path / "long.npy", [1] * 200 + [0] * 5 + [1] * 95)
    best_answer = model.ask(video, QUESTION, ["cat", "owl", "fox"])[0]
    assert best_answer.answer == "cat"
    assert best_answer.evidence[:2] == pytest.approx((200, 205), abs=2)


@pytest.fixture(scope="module")
def cat_then_owl_video(model, tmp_path_factory):
    """A video of 20 seconds, with a cat in the first 5 and an owl in the last 5."""
    path = tmp_path_factory.mktemp("video") / "video.npy"
    return encode_objects(model, path, np.repeat([0, 1, 1, 2], 5))


@pytest.mark.parametrize(("clip", "expected"), [((0, 10), "cat"), ((10, 20), "owl")])
def test_ask_uses_only_given_clip(model, cat_then_owl_video, clip, expected):
    best_answer = model.ask(cat_then_owl_video, QUESTION, ["cat", "owl"], clip=clip)[0]
    assert best_answer.answer == expected
    assert clip[0] <= best_answer.evidence.start < best_answer.evidence.end <= clip[1]


def test_ask_command_uses_clip_only_with_duration(project, model, cat_then_owl_video, capsys):
    evidence = model.ask(cat_then_owl_video, QUESTION, ["cat", "owl"], clip=(10, 20))[0].evidence
    arguments = ["ask", str(cat_then_owl_video.path), QUESTION, f"--run={project}/run", "--json"]
    arguments += ["--options", "cat", "owl", "--clip", "0:10", "0:20"]
    assert main([*arguments, "--duration=20"]) == 0
    assert json.loads(capsys.readouterr().out)["pred_relevant_windows"] == [list(evidence)]
    assert main(arguments) == 1
    assert "needs the video's duration" in capsys.readouterr().err


def test_evaluate_writes_submissions_for_unlabeled_split(project, source_directory, tmp_path):
    columns = [name for name in COLUMNS if name not in ("answer", "start", "end")]
    rows = [[row[name] or "" for name in columns] for row in read_csv_rows(project / "test.csv")]
    write_table(tmp_path / "hidden.csv", columns, rows)
    split_flag = f"--split=hidden={tmp_path}/hidden.csv"
    dataset = run_prepare(source_directory, tmp_path / "data", split_flag)
    assert main(["evaluate", f"{project}/run", f"--data={dataset}", f"--out={tmp_path}/out"]) == 0

    answers_path = tmp_path / "out/predictions/hidden.json"
    windows_path = tmp_path / "out/predictions/hidden.ground.json"
    expected_choice = read_test_predictions(project / "run")[1]["choice"]
    assert read_json(answers_path)["test0-0_1"] == {"prediction": expected_choice}
    combined_path = tmp_path / "combined.json"
    combined_path.write_text(answers_path.read_text() + windows_path.read_text())
    expected_metrics = score_test_split(project, project / "run/predictions/test.jsonl")
    assert score_test_split(project, combined_path) == expected_metrics


def test_submission_of_labeled_split_has_true_indices(project):
    entries = read_json(project / "run/predictions/test.json")
    expected = {
        f"{row['video']}_{row['qid']}": int(row["answer"])
        for row in read_csv_rows(project / "test.csv")
    }
    assert {key: entry["answer"] for key, entry in entries.items()} == expected
    assert read_json(project / "run/predictions/test.ground.json").keys() == entries.keys()


def test_sift_ranks_wrong_choices_first(project, tmp_path):
    overrides = TRAINING_OVERRIDES | {"labels__spoil": 0.15, "method__folds": 2}
    train_tiny_run("qa:sift", project / "data", tmp_path, **overrides)
    rows = [json.loads(line) for line in (tmp_path / "audit.jsonl").read_text().splitlines()]
    noisy_ranks = [rank for rank, row in enumerate(rows) if row["mismatched"]]
    assert noisy_ranks
    assert np.mean(noisy_ranks) < len(rows) / 4
    for row in read_csv_rows(tmp_path / "audit.csv"):
        assert f". {row['answer']}" in row["options"]


def test_retrieval_prefers_options_that_were_training_answers(project, tmp_path):
    train_tiny_run("qa:retrieval", project / "data", tmp_path)
    answers = [record["answer"] for record in read_test_predictions(tmp_path)]
    assert np.mean([answer in OBJECT_NAMES for answer in answers]) > 0.7


def test_prepare_rejects_mixed_question_types(project, source_directory, tmp_path, capsys):
    flags = [
        f"--split=train={project}/train.csv",
        f"--split=test={source_directory}/test.csv",
        f"--features={source_directory}/features",
        f"--out={tmp_path}/data",
    ]
    assert main(["prepare", "qa", *flags]) != 0
    assert "A model answers one type of question" in capsys.readouterr().err


def test_evaluate_rejects_open_questions(project, source_directory, capsys):
    assert main(["evaluate", f"{project}/run", f"--data={source_directory}/data"]) != 0
    assert "trained on multiple-choice questions" in capsys.readouterr().err
