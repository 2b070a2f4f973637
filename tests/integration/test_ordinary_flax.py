"""Trains models that are written like those of Flax's tutorials, with ordinary recipes."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from etils import epath
from flax import nnx

from core_jax.errors import UserError
from core_jax.trainer import Outcome
from core_jax.training.stage_files import read_epoch_log
from tests.helpers.tiny_runs import (
    OBJECT_NAMES,
    assert_close,
    make_tiny_overrides,
    prepare_modified_dataset,
)
from vidsift.config import load_config
from vidsift.runs.loading import load_run
from vidsift.training import train_and_evaluate
from vqa_jax.loss import cross_entropy


class LinenCnn(nn.Module):
    vocabulary: int
    answers: int

    @nn.compact
    def __call__(self, batch, train: bool):
        x = nn.Conv(features=16, kernel_size=(3,))(batch.clips[batch.video])
        x = nn.BatchNorm(use_running_average=not train, momentum=0.8)(x)
        x = nn.Dense(32)(nn.relu(x).reshape(len(x), -1))
        x = nn.Dropout(rate=0.1, deterministic=not train)(x)
        text = nn.Embed(self.vocabulary, 32)(batch.words).sum(axis=1)
        return {"prediction": nn.Dense(self.answers)(x * text), "video": x, "text": text}


class NnxCnn(nnx.Module):
    def __init__(self, vocabulary, answers, clip_count, clip_width, *, rngs: nnx.Rngs):
        self.conv = nnx.Conv(clip_width, 16, kernel_size=(3,), rngs=rngs)
        self.batch_norm = nnx.BatchNorm(16, momentum=0.8, rngs=rngs)
        self.video = nnx.Sequential(
            nnx.Linear(16 * clip_count, 32, rngs=rngs), nnx.Dropout(rate=0.1, rngs=rngs)
        )
        self.embed = nnx.Embed(vocabulary, 32, rngs=rngs)
        self.head = nnx.Linear(32, answers, rngs=rngs)

    def __call__(self, batch):
        x = nnx.relu(self.batch_norm(self.conv(batch.clips[batch.video])))
        x = self.video(x.reshape(len(x), -1))
        text = self.embed(batch.words).sum(axis=1)
        return {"prediction": self.head(x * text), "video": x, "text": text}


def compute_losses_with_infonce(outputs, target, context):
    logits = jnp.where(context.mask, outputs["text"] @ outputs["video"].T, -1e9)
    contrast = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(logits)))
    return {"answer": cross_entropy(outputs, target), "infonce": 0.1 * contrast}


def read_variables(workdir):
    return load_run(workdir, trust_code=True).variables


def build_config(dataset, model_class, **overrides):
    """Returns a config for 48 labels in batches of 21, which neither 2 nor 4 devices divide."""
    config = load_config("qa", make_tiny_overrides("qa", dataset, batch_size=21, **overrides))
    config.model = {"name": model_class}
    config.loss = {"name": compute_losses_with_infonce}
    # Adam would amplify the rounding errors in the gradient of a bias before batch norm.
    config.optimizer.update(name="sgd", learning_rate=0.2, weight_decay=0.0, momentum=0.9)
    return config


@pytest.mark.parametrize(
    ("model_class", "device_counts"), [(LinenCnn, (1, 2, 4)), (NnxCnn, (1, 4))]
)
def test_tutorial_model_trains_equally_on_any_number_of_devices(
    model_class, device_counts, datasets, tmp_path
):
    results = []
    for device_count in device_counts:
        workdir = epath.Path(tmp_path / str(device_count))
        config = build_config(datasets["qa"], model_class, devices=device_count, epochs=12)
        metrics = train_and_evaluate(config, workdir)
        assert metrics["test"]["accuracy"] > 70  # A constant answer has about 30.
        losses = [row["loss/infonce"] for row in read_epoch_log(workdir / "log.jsonl")]
        results.append((losses, read_variables(workdir)))
    for result in results[1:]:
        assert_close(result, results[0], 1e-4)
    means, variances = jax.tree.leaves(results[0][1]["batch_stats"])
    assert means.any() and (variances != 1).all()


@pytest.mark.parametrize("spec", ["qa", "moments:recorrect"])
def test_four_micro_batches_of_8_give_the_update_of_32(spec, datasets, tmp_path):
    """The second update of an epoch has 16 labels, so two of its micro-batches are empty."""
    dataset = datasets[spec.partition(":")[0]]
    variables = []
    for fields in ({"batch_size": 32}, {"batch_size": 8, "accumulation_steps": 4, "devices": 2}):
        workdir = tmp_path / str(fields["batch_size"])
        overrides = make_tiny_overrides(spec, dataset, optimizer__name="sgd", **fields)
        train_and_evaluate(load_config(spec, overrides), workdir)
        variables.append(read_variables(workdir))
    assert_close(variables[1], variables[0])


def add_noise(key, batch):
    return batch._replace(clips=batch.clips + jax.random.normal(key, batch.clips.shape))


def train_two_stages(trainer):
    first = trainer.fit("first", trainer.train, epochs=1)
    return Outcome(trainer.fit("second", trainer.train, weights=first.weights).weights)


def test_recipe_resumes_bit_for_bit(datasets, tmp_path, monkeypatch):
    from core_jax.training import loop

    config = build_config(
        datasets["qa"], NnxCnn, ema_decay=0.9, accumulation_steps=2, freeze="embed", epochs=3
    )
    config.update(batch_size=8, augment_batch=add_noise, checkpoint_seconds=0.0)
    config.method = {"name": train_two_stages}
    train_and_evaluate(config, tmp_path / "whole")

    save_checkpoint = loop._StageRunner._save_checkpoint

    def stop_after_checkpoint(runner, action):
        save_checkpoint(runner, action)
        if runner.stage.name == "second" and runner.loop_state.step >= 4:
            raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(loop._StageRunner, "_save_checkpoint", stop_after_checkpoint)
        train_and_evaluate(config, tmp_path / "resumed")
    train_and_evaluate(config, tmp_path / "resumed")
    whole, resumed = (read_variables(tmp_path / name) for name in ("whole", "resumed"))
    assert_close(resumed, whole, 0)


class MistakenModel(nn.Module):
    answers: int
    mistake: str

    @nn.compact
    def __call__(self, batch, train):
        x = nn.Dense(self.answers)(batch.clips.mean(axis=1))
        match self.mistake:
            case "no gather":
                return x
            case "permanent dropout":
                x = nn.Dropout(0.1, deterministic=False)(x)
            case "permanent batch norm":
                x = nn.BatchNorm(use_running_average=False)(x)
            case "reads target":
                return x[batch.video] + batch.target["answer"][:, None]
            case "reads array":
                x = batch.reshape(-1)
            case "two classes":
                x = x[:, :2]
        return x[batch.video]


class UnsizedModel(nnx.Module):
    def __init__(self, din, rngs):
        self.linear = nnx.Linear(din, 4, rngs=rngs)


def make_mistaken_settings(mistake):
    return {"name": MistakenModel, "mistake": mistake}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (make_mistaken_settings("no gather"), r"returns \[\d+, 4\] for 21 labels.*\n.*each label"),
        (make_mistaken_settings("permanent dropout"), r"in evaluation.*\n.*must not use dropout"),
        (make_mistaken_settings("permanent batch norm"), r"batch_stats.*\n.*update a variable"),
        (make_mistaken_settings("reads target"), r"KeyError: 'answer'.\n.*a training target"),
        (make_mistaken_settings("reads array"), r"flax.py:\d+ \(`x = batch.reshape.*\n.*Batch"),
        (make_mistaken_settings("two classes"), r"2 logits.* 4 answers"),
        ({"name": UnsizedModel}, r"needs a value for din.*clip_width"),
        ({"name": add_noise}, r"must be a Flax module's class"),
    ],
)
def test_model_mistake_is_explained_before_training(settings, message, datasets, tmp_path):
    config = build_config(datasets["qa"], None)
    config.model = settings
    config.loss = {"name": "cross_entropy"}
    with pytest.raises(UserError, match=message):
        train_and_evaluate(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_wrong_option_count_is_refused_before_training(datasets, tmp_path):
    options = {f"a{index}": name for index, name in enumerate(OBJECT_NAMES)}
    dataset = prepare_modified_dataset(datasets["qa"], tmp_path, lambda row: options)
    config = build_config(dataset, None)
    config.model = make_mistaken_settings("two classes") | {"answers": 2}
    with pytest.raises(UserError, match=r"returns \[21, 2\].* have 4 options"):
        train_and_evaluate(config, tmp_path / "run")
