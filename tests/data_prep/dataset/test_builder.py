"""Tests writing a dataset from a stream of examples."""

import tracemalloc

import numpy as np

from core_jax.schema import DatasetMetadata, Pair, StreamMetadata
from data_prep.dataset.builder import (
    LabelFieldSpec,
    VideoExample,
    stage_output_directory,
    write_dataset,
)

FEATURE_WIDTH = 500


def generate_examples(count):
    """Yields `count` examples with 1 MB of features each."""
    for index in range(count):
        rows = np.ones((1000, FEATURE_WIDTH), np.float16)
        yield VideoExample("v", 1, [rows], [Pair(index, "v", "q", "a")], [index], np.zeros((1, 0)))


def measure_peak_bytes(output_directory, example_count):
    metadata = DatasetMetadata("qa", (StreamMetadata("video", FEATURE_WIDTH),), "words", 0)
    field_spec = LabelFieldSpec.from_labels([Pair(0, "", "")])
    tracemalloc.start()
    try:
        with stage_output_directory(output_directory) as directory:
            splits = {"train": generate_examples(example_count)}
            write_dataset(directory, metadata, splits, field_spec)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return peak_bytes


def test_write_dataset_memory_does_not_grow_with_the_features(tmp_path):
    small_peak = measure_peak_bytes(tmp_path / "small", example_count=2)
    large_peak = measure_peak_bytes(tmp_path / "large", example_count=40)
    assert large_peak < small_peak + 5e6


def test_label_field_spec_omits_optional_keys_that_no_label_uses():
    labels = [Pair(0, "v", "who", "man"), Pair(1, "v", "why", "fun", clip=(1, 2), fields={"k": 1})]
    field_spec = LabelFieldSpec.from_labels(labels, has_option_vectors=True)
    assert field_spec.standard_keys == ["qid", "video", "text", "answer", "type", "clip"]
    assert field_spec.extra_fields == ["k"]
    assert not field_spec.has_option_vectors
