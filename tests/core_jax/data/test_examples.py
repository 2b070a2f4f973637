"""Tests which arrays the copies of an `Examples` share on the devices."""

import numpy as np
import pytest

from tests.helpers.minimal_trainer import make_minimal_trainer


@pytest.fixture
def examples(tmp_path):
    return make_minimal_trainer(tmp_path, 16, devices=1).train


def test_with_target_shares_text_columns_on_devices(examples):
    first_columns = examples.with_target(weight=np.ones(16))._device_columns
    second_columns = examples.with_target(weight=np.zeros(16))._device_columns
    assert second_columns["sentence"] is first_columns["sentence"]


def test_with_target_uses_current_values_of_mutated_target(examples):
    weight = np.ones(16, np.float32)
    assert examples.with_target(weight=weight)._device_columns["target"]["weight"][3] == 1
    weight[3] = 0
    assert examples.with_target(weight=weight)._device_columns["target"]["weight"][3] == 0


def test_select_labels_does_not_reuse_cached_text_columns(examples):
    columns = examples._device_columns
    reversed_columns = examples.select_labels(np.arange(16)[::-1])._device_columns
    np.testing.assert_array_equal(reversed_columns["sentence"], columns["sentence"][::-1])
