"""Runs `find` and `ask` from the command line and from Python, with and without a trained run."""

import json

import numpy as np
import pytest
from PIL import Image

import vidsift
from core_jax.errors import UserError
from core_jax.temporal_iou import compute_iou
from data_prep.encoders.names import DEFAULT_VIDEO_ENCODER
from data_prep.video.decoding import VideoReader
from tests.helpers.tiny_media import require_pretrained_model, save_contrastive_model, write_video
from tests.helpers.tiny_runs import read_test_predictions
from vidsift.cli import main

pytestmark = pytest.mark.usefixtures("private_caches")

RGB_BY_COLOR = {"red": (255, 0, 0), "blue": (0, 0, 255)}
TRAIN_VIDEO_COUNT = 64
TRAIN_VIDEO_SECONDS = 16
PIXEL_FEATURE_WIDTH = 196


def write_square_video(path, duration, *events):
    """Writes a gray video at 2 fps, with a square during each (color, start, end) of `events`."""

    def render_frame(time):
        frame = np.full((32, 32, 3), 100, np.uint8)
        for color, start, end in events:
            if start <= time < end:
                frame[8:24, 8:24] = RGB_BY_COLOR[color]
        return frame

    return write_video(path, np.arange(2 * duration) / 2, 2, render_frame)


def compute_window_iou(window, start, end):
    return compute_iou(np.array([window.start, window.end]), np.array([start, end]))


class CommandRunner:
    """Runs `vidsift` in this process, and checks its exit status."""

    def __init__(self, capsys):
        self._capsys = capsys

    def get_output(self, *arguments):
        """Returns the stdout of a command that must succeed."""
        return self._run_command(arguments, expected_status=0).out

    def get_error(self, *arguments):
        """Returns the stderr of a command that must fail."""
        return self._run_command(arguments, expected_status=1).err

    def _run_command(self, arguments, expected_status):
        self._capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == expected_status
        return self._capsys.readouterr()


@pytest.fixture
def cli(capsys):
    return CommandRunner(capsys)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """The directory of a tiny CLIP model with random weights."""
    directory = tmp_path_factory.mktemp("clip")
    save_contrastive_model(directory, "clip")
    return str(directory)


@pytest.fixture(scope="module")
def data_root(tmp_path_factory, private_caches):
    """A directory with `videos/`, `features/`, and their labels `moments.csv` and `qa.csv`."""
    root = tmp_path_factory.mktemp("data")
    (root / "videos").mkdir()
    (root / "features").mkdir()
    rng = np.random.default_rng(0)
    moment_lines = ["video,start,end,query"]
    qa_lines = ["video,question,answer"]
    for index in range(TRAIN_VIDEO_COUNT):
        color_index = index % 2
        color = list(RGB_BY_COLOR)[color_index]
        length = int(rng.integers(2, TRAIN_VIDEO_SECONDS + 1))
        start = int(rng.integers(TRAIN_VIDEO_SECONDS + 1 - length))
        end = start + length
        video_path = root / "videos" / f"v{index}.mp4"
        write_square_video(video_path, TRAIN_VIDEO_SECONDS, (color, start, end))
        np.save(root / "features" / f"v{index}.npy", np.tile(np.eye(4)[color_index], (5, 1)))
        moment_lines.append(f"v{index},{start},{end},a {color} square")
        qa_lines.append(f"v{index},what color is it,{color}")
    (root / "moments.csv").write_text("\n".join(moment_lines))
    (root / "qa.csv").write_text("\n".join(qa_lines))
    return root


def train_run(data_root, name, task, source_flags, overrides):
    """Prepares a dataset for `task`, trains on it, and returns the run directory."""
    dataset_path = data_root / f"{name}.data"
    split_flag = f"--split=train={data_root}/{task}.csv"
    assert main(["prepare", task, split_flag, *source_flags, f"--out={dataset_path}"]) == 0
    overrides = {"data": dataset_path, "devices": 1, "batch_size": 16, **overrides}
    config_flags = [f"--config.{field}={value}" for field, value in overrides.items()]
    assert main(["train", f"--config={task}", f"--workdir={data_root / name}", *config_flags]) == 0
    return data_root / name


SMALL_QA_OVERRIDES = {"epochs": 8, "model.members": 1, "model.width": 32}


@pytest.fixture(scope="module")
def moments_run(data_root):
    source_flags = [f"--videos={data_root}/videos", "--encoder=pixels"]
    return train_run(
        data_root, "moments", "moments", source_flags, {"epochs": 15, "model.members": 1}
    )


@pytest.fixture(scope="module")
def qa_run(data_root):
    source_flags = [f"--videos={data_root}/videos", "--encoder=pixels"]
    return train_run(data_root, "qa", "qa", source_flags, SMALL_QA_OVERRIDES)


@pytest.fixture(scope="module")
def feature_qa_run(data_root):
    """A run on feature files whose encoder was not named."""
    source_flags = [f"--features={data_root}/features", "--text-encoder=words"]
    return train_run(data_root, "feature_qa", "qa", source_flags, SMALL_QA_OVERRIDES)


def test_training_free_find_returns_the_window_of_highest_similarity(tmp_path, encoder, cli):
    path = write_square_video(tmp_path / "a.mp4", 12, ("red", 3, 7))
    model = vidsift.load(encoder=encoder)
    video = model.encode(path)
    queries = ["red", "square", "a b c"]
    lines = cli.get_output("find", path, *queries, "--encoder", encoder, "--json").splitlines()
    for query, line in zip(queries, lines, strict=True):
        windows = model.find(video, query)
        assert json.loads(line) == {
            "query": query,
            "pred_relevant_windows": [list(window) for window in windows],
            "match": model.match(video, query),
        }
        frames = model.retriever.standardize_frames(video.features)
        z_scores = frames @ model.predictor.embed_query(query)
        best_rows = slice(int(windows[0].start * 2), int(windows[0].end * 2))
        assert z_scores[best_rows].max() == z_scores.max()
        similarity = model.similarity(video, query)
        assert similarity.shape == (24,)
        assert abs(similarity).max() <= 1


def test_find_fails_on_a_directory_with_no_readable_video(tmp_path, encoder, cli):
    (tmp_path / "broken.mp4").touch()
    assert "none of its 1 videos" in cli.get_error("find", tmp_path, "red", "--encoder", encoder)


def test_find_skips_a_broken_file_in_a_directory(tmp_path, encoder, cli, caplog):
    (tmp_path / "broken.mp4").touch()
    write_square_video(tmp_path / "a.mp4", 4)
    write_square_video(tmp_path / "b.mp4", 70, ("red", 61, 65))
    # Matplotlib would fail on this query if it parsed the title as math.
    arguments = ["find", tmp_path, r"red $\x$", "--encoder", encoder]
    records = [json.loads(line) for line in cli.get_output(*arguments, "--json").splitlines()]
    assert {record["vid"] for record in records} == {"a", "b"}
    assert records[0]["match"] >= records[1]["match"]
    assert "broken.mp4" in caplog.text

    image_path = tmp_path / "out" / "timeline.png"
    best_record = max(records, key=lambda record: record["pred_relevant_windows"][0][2])
    last_line = cli.get_output(*arguments, "--top=1", "--picture", image_path).splitlines()[-1]
    assert last_line.endswith(best_record["path"])
    assert Image.open(image_path).width > 1000
    assert "exists" in cli.get_error(*arguments, "--picture", image_path)


def test_find_saves_windows_as_clips(tmp_path, encoder, cli):
    path = write_square_video(tmp_path / "a.mp4", 12, ("red", 3, 7))
    clip_directory = tmp_path / "clips"
    arguments = ["find", path, "../red", "--encoder", encoder, "--top=1", "--clips", clip_directory]
    [(start, end, _)] = json.loads(cli.get_output(*arguments, "--json"))["pred_relevant_windows"]
    [clip_path] = (clip_directory / "1_red").iterdir()
    assert VideoReader(clip_path).duration_seconds == pytest.approx(end - start, abs=0.1)
    assert "not empty" in cli.get_error(*arguments)


def prepare_test_split(directory, encoder, cli):
    """Writes three videos and a dataset with only a test split. Returns the paths of both."""
    video_paths = []
    lines = ["video,start,end,query"]
    for start in range(3):
        end = 2 * start + 3
        path = write_square_video(directory / f"v{start}.mp4", 12, ("red", start, end))
        video_paths.append(path)
        lines.append(f"v{start},{start},{end},red")
    (directory / "test.csv").write_text("\n".join(lines))
    flags = [f"--split=test={directory}/test.csv", "--videos", directory, "--encoder", encoder]
    cli.get_output("prepare", "moments", *flags, "--out", directory / "data")
    return video_paths, directory / "data"


def test_search_run_agrees_with_training_free_find(tmp_path, encoder, cli):
    video_paths, data = prepare_test_split(tmp_path, encoder, cli)
    flags = ["--config=benchmark:tacos,search", f"--data={data}", "--seeds=0"]
    table = cli.get_output("sweep", *flags, f"--workdir={tmp_path}/sweep")
    run = tmp_path / "sweep/runs/search/seed0"
    metrics = json.loads(cli.get_output("evaluate", run))
    assert f"{metrics['test']['mIoU']:.2f}" in table
    cli.get_output("report", run)
    for model in (vidsift.load(encoder=encoder), vidsift.load(run)):
        for path, record in zip(video_paths, read_test_predictions(run), strict=True):
            best_window = model.find(model.encode(path), "red")[0]
            assert best_window[:2] == tuple(record["pred_relevant_windows"][0][:2])


def test_search_config_rejects_a_training_method(tmp_path, encoder, cli):
    _, data = prepare_test_split(tmp_path, encoder, cli)
    flags = [f"--config.data={data}", f"--workdir={tmp_path}/run"]
    assert "takes no method" in cli.get_error("train", "--config=moments:search,sift", *flags)


def test_search_config_rejects_features_without_a_text_tower(tmp_path, cli):
    _, data = prepare_test_split(tmp_path, "pixels", cli)
    flags = [f"--config.data={data}", f"--workdir={tmp_path}/run"]
    assert "one CLIP or SigLIP" in cli.get_error("train", "--config=moments:search", *flags)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["absent.mp4", "x"], "absent.mp4: no such file"),
        (["a.mp4", " "], "empty"),
        (["a.mp4", "x", "--top=0"], "--top"),
        (["a.mp4", "x", "--encoder=pixels"], "cannot compare a text with a frame"),
        (["a.mp4", "x", "--encoder={encoder}", "--duration=3"], "--duration is for feature files"),
        (["a.mp4", "x", "--picture=a.mp4"], "--picture must end in"),
        (["a.mp4", "x", "--run=."], "is not a run"),
    ],
)
def test_find_reports_invalid_arguments(
    arguments, expected_message, tmp_path, monkeypatch, encoder, cli
):
    monkeypatch.chdir(tmp_path)
    write_square_video(tmp_path / "a.mp4", 2)
    arguments = [argument.format(encoder=encoder) for argument in arguments]
    assert expected_message in cli.get_error("find", *arguments)


@pytest.fixture(scope="module")
def encoded_video(tmp_path_factory, encoder, private_caches):
    path = write_square_video(tmp_path_factory.mktemp("video") / "a.mp4", 2)
    return vidsift.load(encoder=encoder).encode(path)


def test_model_rejects_a_video_from_another_encoder_of_equal_width(tmp_path, encoded_video):
    save_contrastive_model(tmp_path / "other", "clip", seed=1)
    with pytest.raises(UserError, match=r"encoder is .*other, not .*clip"):
        vidsift.load(encoder=str(tmp_path / "other")).find(encoded_video, "x")


def test_model_rejects_a_video_of_another_rate(encoder, encoded_video):
    with pytest.raises(UserError, match="fps is 4, not 2"):
        vidsift.load(encoder=encoder, fps=4).find(encoded_video, "x")


def test_training_free_model_rejects_ask(encoder, encoded_video):
    with pytest.raises(UserError, match="needs a --run"):
        vidsift.load(encoder=encoder).ask(encoded_video, "x")


def test_pretrained_siglip_finds_an_object(shared):
    model = vidsift.load(encoder=require_pretrained_model(DEFAULT_VIDEO_ENCODER))
    video = model.encode(shared / "videos" / "fruit-and-vegetable-detection.gif")
    assert compute_window_iou(model.find(video, "an orange")[0], 5.4, 6.7) >= 0.7


def test_run_finds_events_in_videos_of_any_length(tmp_path, moments_run):
    model = vidsift.load(moments_run)
    for duration, start, end in [(16, 5, 9), (120, 61, 67), (120, 30, 52)]:
        video = model.encode(write_square_video(tmp_path / "a.mp4", duration, ("red", start, end)))
        best_window = model.find(video, "a red square")[0]
        assert compute_window_iou(best_window, start, end) >= 0.7, (start, end, best_window)


def test_ask_ranks_the_answers_of_a_run(tmp_path, qa_run, cli):
    path = write_square_video(tmp_path / "a.mp4", 16, ("blue", 4, 12))
    record = json.loads(cli.get_output("ask", path, "What color is it?", "--run", qa_run, "--json"))
    answers, probabilities = zip(*record["answers"])
    assert record["answer"] == "blue"
    assert answers == ("blue", "red")
    assert sum(probabilities) == pytest.approx(1, abs=1e-4)


def test_run_rejects_inputs_with_other_settings(tmp_path, data_root, moments_run, cli):
    video_path = data_root / "videos" / "v0.mp4"
    np.save(tmp_path / "fast.npy", np.ones((64, PIXEL_FEATURE_WIDTH)))
    np.save(tmp_path / "nan.npy", np.full((32, PIXEL_FEATURE_WIDTH), np.nan))
    for arguments, expected_message in [
        (["ask", video_path, "x"], "trained for moments, not qa"),
        (["find", video_path, "x", "--encoder=vgg16"], "encoder is pixels, not vgg16"),
        (["find", video_path, "x", "--fps=1"], "fps is 2.0, not 1.0"),
        (["find", tmp_path / "fast.npy", "x", "--duration=16"], "has 4 rows a second"),
        (["find", tmp_path / "nan.npy", "x"], "NaN"),
        (["find", data_root / "features" / "v0.npy", "x"], "feature width is 196, not 4"),
    ]:
        assert expected_message in cli.get_error(*arguments, "--run", moments_run)


def test_run_without_a_named_encoder_rejects_a_video_file(data_root, feature_qa_run, cli):
    error = cli.get_error("ask", data_root / "videos" / "v0.mp4", "x", "--run", feature_qa_run)
    assert "an encoder that was not named" in error


def test_ask_takes_a_feature_file(data_root, feature_qa_run, cli):
    feature_path = data_root / "features" / "v1.npy"
    output = cli.get_output("ask", feature_path, "what color is it", "--run", feature_qa_run)
    assert output.splitlines()[1].endswith("%  blue")


def test_find_gives_equal_results_for_a_video_and_its_features(
    tmp_path, data_root, moments_run, cli
):
    video_path = data_root / "videos" / "v0.mp4"
    feature_path = tmp_path / "v0.npy"
    np.save(feature_path, vidsift.load(moments_run).encode(video_path).features)
    image_path = tmp_path / "timeline.svg"
    arguments = ["a red square", "--run", moments_run]
    feature_output = cli.get_output("find", feature_path, *arguments, "--picture", image_path)
    assert feature_output == cli.get_output("find", video_path, *arguments)
    assert "<svg" in image_path.read_text()
