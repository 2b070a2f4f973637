"""Runs the examples of docs/guides/notebooks.md, and checks its claims about the user's code."""

import contextlib
import json
import re
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import vidsift
from core_jax.dataset import Dataset
from core_jax.errors import UserError
from morp_jax.long_video.chunking import ChunkingConfig
from tests.helpers.tiny_runs import assert_close, make_tiny_overrides, read_test_predictions
from vidsift.inference.inspection import Activations, RunInspector

ROOT = Path(__file__).parents[2]
GUIDE_SOURCES = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/guides/notebooks.md").read_text(), flags=re.DOTALL
)
CELL_SOURCE = """
from flax import nnx

class Pooling(nnx.Module):
    def __init__(self, clip_width, answers, activation, note, rngs):
        self.score = nnx.Linear(clip_width, 1, rngs=rngs)
        self.head = nnx.Linear(clip_width, answers, rngs=rngs)
        self.activation = activation

    def __call__(self, batch):
        clips = batch.clips[batch.video]
        attention = nnx.softmax(self.score(clips)[..., 0])
        self.sow(nnx.Intermediate, "attention", attention)
        return self.head(self.activation((attention[..., None] * clips).sum(axis=1)))

def scale_clips(key, batch):
    return batch._replace(clips=2 * batch.clips)
"""


@pytest.fixture(scope="module")
def guide(datasets, tmp_path_factory):
    """The variables of the guide's examples, which run with a tiny model."""
    directory = tmp_path_factory.mktemp("guide")
    (directory / "DATASET").symlink_to(datasets["moments"])
    overrides = make_tiny_overrides("moments", "DATASET")
    source = "\n".join(GUIDE_SOURCES).replace('{"data": "DATASET", "epochs": 2}', repr(overrides))
    namespace = {}
    with contextlib.chdir(directory):
        exec(source, namespace)
    return types.SimpleNamespace(directory=directory, **namespace)


def test_guide_takes_steps_without_a_run_directory(guide):
    assert guide.state.step == 3
    assert guide.metrics["count"] == 16
    assert sorted(path.name for path in guide.directory.iterdir()) == ["DATASET", "RUN"]


def test_batch_rows_reproduce_the_stored_predictions(guide):
    records = [read_test_predictions(guide.directory / "RUN")[index] for index in (3, 0)]
    assert [label.qid for label in guide.labels] == [record["qid"] for record in records]
    assert guide.batch.label_id.tolist() == [3, 0]
    assert guide.batch.video_id[guide.batch.video].tolist() == [1, 0]
    task = guide.model.trained_run.predictor.task
    top_spans = jax.jit(task.decode)(guide.activations.outputs).windows[:, 0, :2]
    expected_windows = [record["pred_relevant_windows"][0][:2] for record in records]
    assert_close(top_spans * guide.bounds[:, 1:], np.array(expected_windows), 1e-2)


def test_module_and_weights_give_the_same_outputs(guide):
    outputs = jax.jit(guide.model.module.apply)(guide.model.weights, guide.batch)
    assert_close(outputs.logits, guide.logits)


def test_get_batch_selects_by_qid(guide):
    batch, labels, _ = guide.model.get_batch("test", qids=[label.qid for label in guide.labels])
    assert labels == guide.labels
    assert_close(batch, guide.batch)


def test_long_video_has_a_row_for_each_chunk(guide, datasets):
    run = guide.model.trained_run
    chunked_run = run.with_task(run.predictor.task.with_chunking_config(ChunkingConfig(4.0, 4.0)))
    dataset = Dataset(datasets["moments"])
    split = dataset.split("test")
    index = int(np.argmax(split.row_counts[split.video_index]))
    batch, labels, bounds = RunInspector(chunked_run).build_batch(dataset, "test", None, [index])
    assert len(labels) > 1
    assert labels == [split.labels[index]] * len(bounds)
    frames = split.frames(split.video_index[index])
    standardize = run.predictor.preprocessor.video_standardizer
    assert_close(batch.clips[batch.video, 0], standardize(frames[bounds[:, 0].astype(int)]), 1e-2)


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"qids": ["absent"]}, "no label with the qid 'absent'"),
        ({"indices": [18]}, "out of bounds"),
        ({"indices": []}, "no label is selected"),
        ({"qids": [0], "indices": [0]}, "not both"),
    ],
)
def test_get_batch_rejects_invalid_selection(guide, selection, message):
    with pytest.raises(UserError, match=message):
        guide.model.get_batch("test", **selection)


def test_nnx_model_from_a_cell_is_tracked_and_inspected(datasets, tmp_path, monkeypatch, caplog):
    def execute_cell(source):
        cell = types.ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", cell)
        exec(source, vars(cell))
        config = vidsift.load_config("qa", make_tiny_overrides("qa", datasets["qa"], epochs=1))
        config.model = {"name": cell.Pooling, "activation": nnx.gelu, "note": "os:name"}
        config.augment_batch = cell.scale_clips
        return config

    metrics = vidsift.train_and_evaluate(execute_cell(CELL_SOURCE), tmp_path)
    assert "config.model.name, Pooling, is not defined in a file" in caplog.text
    assert vidsift.train_and_evaluate(execute_cell(CELL_SOURCE), tmp_path) == metrics

    model = vidsift.load(tmp_path, trust_code=True)
    assert model.trained_run.predictor.config["model"]["note"] == "os:name"
    batch, _, _ = model.get_batch("test")
    activations = model.compute_activations(batch)
    assert type(model.module) is sys.modules["__main__"].Pooling
    assert_close(nnx.jit(lambda module: module(batch))(model.module), activations.outputs)
    assert_close(activations.attention["attention"].sum(axis=1), np.ones(8))

    with pytest.raises(UserError, match="the definition of __main__:scale_clips"):
        vidsift.train_and_evaluate(execute_cell(CELL_SOURCE.replace("2 *", "3 *")), tmp_path)
    with pytest.raises(UserError, match="the definition of __main__:Pooling"):
        vidsift.train_and_evaluate(execute_cell(CELL_SOURCE.replace(".sum", ".max")), tmp_path)
    vidsift.load(tmp_path, trust_code=True)
    assert "the definition of __main__:Pooling has changed" in caplog.text
    del sys.modules["__main__"].Pooling
    with pytest.raises(UserError, match="its definition was in no file"):
        vidsift.load(tmp_path, trust_code=True)


def test_attention_selects_intermediates_by_their_last_name():
    intermediates = {"a/attention": 1, "b/attention_weights": 2, "attention/hidden": 3}
    assert list(Activations(None, intermediates).attention.values()) == [1, 2]


def test_tour_has_no_stored_outputs():
    cells = json.loads((ROOT / "notebooks/tour.ipynb").read_text())["cells"]
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
