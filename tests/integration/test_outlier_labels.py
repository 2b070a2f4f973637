"""Tests that an unusually large label increases the padding of only its own batch."""

import dataclasses
from pathlib import Path

import jax
import numpy as np

from core_jax.data.collation import collate_batch
from core_jax.data.examples import Examples
from core_jax.data.sampler import build_batch_indices
from core_jax.dataset import Dataset
from core_jax.trainer import Trainer
from tests.helpers.tiny_runs import train_tiny_run
from tests.helpers.written_runs import make_moment_labels, write_random_dataset
from vidsift.runs.loading import load_run

STORED_QA_RUN = Path(__file__).parents[1] / "stored/v2/qa/run"


def test_long_question_widens_only_its_batch(datasets):
    predictor = load_run(STORED_QA_RUN).predictor
    split = Dataset(datasets["qa"]).split("train")
    split.labels[20] = dataclasses.replace(split.labels[20], text="what " * 128)
    examples = predictor.build_examples(split)
    batch_indices = build_batch_indices(
        np.arange(48), examples.video_indices, 16, predictor.devices.device_count
    )
    word_ids = [np.asarray(batch.words) for batch in examples.iterate_batches(batch_indices)]
    assert [ids.shape[1] for ids in word_ids] == [5, 128, 5]
    assert sum(map(np.count_nonzero, word_ids)) == 128 + 23 * 3 + 24 * 5


def test_query_with_many_windows_allocates_only_for_itself(tmp_path, monkeypatch):
    labels = [label for prefix in "abcd" for label in make_moment_labels(prefix)]
    windows = tuple((index / 10, index / 10 + 0.5) for index in range(100))
    labels[7] = dataclasses.replace(labels[7], windows=windows)
    dataset_path = write_random_dataset(
        tmp_path / "data", train=labels, test=make_moment_labels("t")
    )
    fit = Trainer.fit
    iterate_step_chunks = Examples.iterate_step_chunks
    memory_bank_counts = []
    window_counts = []  # The padded number of windows in each training step.

    def record_fit(self, *arguments, memory, **options):
        memory_bank_counts.append(memory.shape[0] * memory.shape[1])
        monkeypatch.setattr(Examples, "iterate_step_chunks", record_step_chunks)
        return fit(self, *arguments, memory=memory, **options)

    def record_step_chunks(self, *arguments, **options):
        for chunk in iterate_step_chunks(self, *arguments, **options):
            target = jax.eval_shape(collate_batch, chunk.device_dataset, chunk.indices).target
            if "windows" in target:
                window_counts.extend([target["windows"].shape[1]] * chunk.stop_step)
            yield chunk

    monkeypatch.setattr(Trainer, "fit", record_fit)
    train_tiny_run(
        "moments:recorrect", dataset_path, tmp_path / "run", method__clean=False, batch_size=8
    )
    assert memory_bank_counts == [139]
    assert sorted(window_counts) == [1] * (len(window_counts) - 2) + [100, 100]
