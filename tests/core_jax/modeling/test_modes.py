"""Tests that a Flax model gets the training mode under any of its conventional names."""

import flax.linen as nn
import pytest

from core_jax.modeling.modes import apply_model


class TrainArgument(nn.Module):
    def __call__(self, batch, train):
        return train


class TrainingKeyword(nn.Module):
    def __call__(self, batch, *, training=True):
        return training


class IsTrainingField(nn.Module):
    is_training: bool = False

    def __call__(self, batch):
        return self.is_training


class MergedDeterministic(nn.Module):
    deterministic: bool | None = None

    def __call__(self, batch, deterministic=None):
        return not nn.merge_param("deterministic", self.deterministic, deterministic)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "model_class", [TrainArgument, TrainingKeyword, IsTrainingField, MergedDeterministic]
)
def test_apply_model_passes_mode(model_class, training):
    assert apply_model(model_class(), {}, None, training=training) is training
