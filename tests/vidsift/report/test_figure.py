"""Tests of `vidsift figure`, which read the text and the geometry of its SVG."""

import base64
import dataclasses
import io
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from PIL import Image

from core_jax.errors import UserError
from core_jax.io import files
from core_jax.schema import Moment, Pair
from tests.helpers.mock_sweeps import write_moment_dataset
from tests.helpers.tiny_media import write_video
from tests.helpers.written_runs import (
    make_moment_labels,
    make_predictor_with_iou,
    write_finished_run,
    write_random_dataset,
)
from vidsift import cli
from vidsift.config import load_config
from vidsift.report import write_figure

SVG_NAMESPACE = "{http://www.w3.org/2000/svg}"
FIRST_RUN_COLOR = "#0072b2"


def write_run(path, data, predict_label, task="moments"):
    return write_finished_run(load_config(task, {"data": data}), path, predict_label).path


def read_texts(path):
    return [element.text for element in ElementTree.parse(path).iter(f"{SVG_NAMESPACE}text")]


def read_shapes(path, fill_color):
    """Returns the [points, 2] coordinates of each shape that is filled with `fill_color`."""
    return [
        np.array(re.findall(r"-?[\d.]+", element.get("d")), float).reshape(-1, 2)
        for element in ElementTree.parse(path).iter(f"{SVG_NAMESPACE}path")
        if f"fill: {fill_color}" in element.get("style", "")
    ]


def read_bar_fractions(path, fill_color):
    """Returns the left and the right end of each bar, as fractions of the timeline."""
    timeline_x = read_shapes(path, "#f2f2f2")[0][:, 0]
    bars = [(shape[:, 0].min(), shape[:, 0].max()) for shape in read_shapes(path, fill_color)]
    return (np.array(bars) - timeline_x.min()) / np.ptp(timeline_x)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs on 20 s videos. The first has an IoU of (N + 1) / 8 on video bN, the second 0.75."""
    directory = tmp_path_factory.mktemp("runs")
    data = write_moment_dataset(directory / "data")

    def predict_label(label):
        return make_predictor_with_iou((int(label.video[1]) + 1) / 8)(label)

    return [
        write_run(directory / "plain/seed0", data, predict_label),
        write_run(directory / "ours", data, make_predictor_with_iou(0.75)),
    ]


@pytest.fixture
def svg_path(tmp_path):
    return tmp_path / "figure.svg"


def test_figure_shows_windows_and_iou_of_each_run(runs, svg_path):
    write_figure(runs, svg_path, qids=["b3.1"])
    assert read_texts(svg_path)[:9] == [
        "a door opens",
        *("Ground truth", "8.0–20.0 s"),
        *("plain", "IoU 0.50", "8.0–14.0 s"),
        *("ours", "IoU 0.75", "8.0–17.0 s"),
    ]
    np.testing.assert_allclose(read_bar_fractions(svg_path, FIRST_RUN_COLOR), [[0.4, 0.7]], 1e-4)


def test_command_states_default_selection_and_embeds_truetype(runs, tmp_path, capsys):
    path = tmp_path / "figure.PDF"
    assert cli.main(["figure", *map(str, runs), f"--out={path}", "--names", "A", "B"]) == 0
    output = capsys.readouterr().out
    assert output.startswith(f"{path}\nIt shows 3 of the 10 labels of test, at evenly spaced ranks")
    assert re.findall(r"b(\d)\.\d", output.splitlines()[1]) == ["4", "2", "0"]
    content = path.read_bytes()
    assert b"/FontFile2" in content
    assert b"/Type3" not in content
    assert b"/MediaBox [ 0 0 234 " in content  # 3.25 inches.
    write_figure(runs, path, names=["A", "B"])
    assert path.read_bytes() == content


def test_figure_wraps_long_text_and_keeps_markup_as_text(svg_path, tmp_path):
    query = r"a man pays $5 and $\x <b> " + "WWW " * 30 + "\x07" + "m" * 90
    data = write_random_dataset(
        tmp_path / "data", train=make_moment_labels("a"), test=make_moment_labels("b", query)
    )
    run = write_run(tmp_path / "run", data, make_predictor_with_iou(1))
    write_figure([run], svg_path, count=1, names=["$a$"])
    texts = read_texts(svg_path)
    lines = texts[: texts.index("Ground truth")]
    assert "".join(lines).replace(" ", "") == re.sub("[ \x07]", "", query)
    font = FontProperties(size=7)
    widths = [text_to_path.get_text_width_height_descent(line, font, False)[0] for line in lines]
    assert 200 < max(widths) <= 234
    assert "$a$" in texts


def test_figure_zooms_timeline_and_frames_to_short_windows(svg_path, tmp_path):
    (tmp_path / "videos").mkdir()
    write_video(
        tmp_path / "videos/b.mp4",
        range(20),
        1,
        lambda second: np.full((32, 32, 3), 255 * (14 <= second < 17), np.uint8),
    )
    labels = [Moment(7, "b", "a flash", ((15.0, 16.0),))]
    data = write_random_dataset(tmp_path / "data", train=make_moment_labels("a"), test=labels)
    run = write_run(tmp_path / "run", data, make_predictor_with_iou(1))
    assert write_figure([run], svg_path, qids=["7"], videos=tmp_path / "videos").qids == [7]
    fractions = read_bar_fractions(svg_path, FIRST_RUN_COLOR)
    np.testing.assert_allclose(fractions, [[1 / 3, 2 / 3]], 1e-4)
    encoded_image = re.search(r"base64,([^\"]*)", svg_path.read_text())[1]
    strip = Image.open(io.BytesIO(base64.b64decode(encoded_image)))
    assert np.array(strip.convert("L")).min() > 200


def test_qa_figure_shows_answers_and_evidence(svg_path, tmp_path):
    label = Pair("q", "b", "What barks?", "a dog", evidence=((5.0, 10.0),))
    train_labels = [dataclasses.replace(label, video="a")]
    data = write_random_dataset(tmp_path / "data", train=train_labels, test=[label])
    qa_runs = [write_run(tmp_path / name, data, lambda _: "cat", "qa") for name in ("one", "two")]
    prediction = {"qid": "q", "answer": "dog", "pred_relevant_windows": [[2, 8, 0.9], [0, 1, 0.1]]}
    files.write_jsonl(qa_runs[0] / "predictions/test.jsonl", [prediction])
    write_figure(qa_runs, svg_path)
    assert read_texts(svg_path)[:9] == [
        "What barks?",
        *("Ground truth", "a dog (5.0–10.0 s)"),
        *("one", "right", "dog (2.0–8.0 s)"),
        *("two", "wrong", "cat"),
    ]
    np.testing.assert_allclose(read_bar_fractions(svg_path, FIRST_RUN_COLOR), [[0.1, 0.4]], 1e-4)


def test_highlight_figure_shows_saliency_curves(svg_path, tmp_path):
    label = Moment("q", "b", "surfing", fields={"saliency_scores": [[0], [1], [0], [0]]})
    train_labels = [dataclasses.replace(label, video="a")]
    data = write_random_dataset(tmp_path / "data", train=train_labels, test=[label])
    run = write_run(tmp_path / "run", data, lambda _: (0, 1))
    prediction = {"qid": "q", "pred_saliency_scores": [0.1, 0.5, 0.2, 0.9]}
    files.write_jsonl(run / "predictions/test.jsonl", [prediction])
    write_figure([run], svg_path)
    assert "AP 0.25" in read_texts(svg_path)  # The trapezoid between the precisions 0 and 1 / 2.
    [curve] = read_shapes(svg_path, FIRST_RUN_COLOR)
    peak_x = curve[curve[:, 1] == curve[:, 1].min(), 0]
    fractions = (peak_x - curve[:, 0].min()) / np.ptp(curve[:, 0])
    np.testing.assert_allclose([fractions.min(), fractions.max()], [0.75, 1], 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"qids": ["b9"]}, "no label with the qid 'b9'"),
        ({"split": "train"}, "not scored on 'train', only on test"),
        ({"names": ["A"]}, r"1 name\(s\) for 2 run"),
        ({"count": 0}, "--count is 0"),
        ({"width_inches": 0.5}, "--width is 0.5"),
    ],
)
def test_figure_rejects_invalid_option(runs, svg_path, options, message):
    with pytest.raises(UserError, match=message):
        write_figure(runs, svg_path, **options)
    assert not svg_path.exists()


def test_figure_rejects_other_suffix_and_keeps_foreign_file(runs, svg_path):
    with pytest.raises(UserError, match=r"must end in \.pdf or \.svg"):
        write_figure(runs, svg_path.with_suffix(".png"))
    svg_path.write_text("<svg/>")
    with pytest.raises(UserError, match="is not from `vidsift figure`"):
        write_figure(runs, svg_path)
    assert svg_path.read_text() == "<svg/>"


def test_figure_requires_same_test_labels_but_not_same_dataset(runs, svg_path, tmp_path):
    def write_other_run(name, test_labels):
        train_labels = make_moment_labels("c")
        data = write_random_dataset(tmp_path / name, train=train_labels, test=test_labels)
        return write_run(tmp_path / f"{name}_run", data, make_predictor_with_iou(1))

    write_figure([*runs, write_other_run("same", make_moment_labels("b"))], svg_path)
    assert read_texts(svg_path).count("IoU 1.00") == 3
    with pytest.raises(UserError, match="have different labels in test"):
        write_figure([*runs, write_other_run("other", make_moment_labels("b", "it"))], svg_path)
