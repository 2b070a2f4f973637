"""Tests of the rounds of self-paced learning, with a mock trainer that returns fixed ratios."""

from types import SimpleNamespace

import numpy as np
import pytest

from vqa_jax.methods.self_paced import train_self_paced

PAIR_COUNT = 5
FIRST_RATIOS = [0.1, 1, 2, 3, 4]  # Their 15th percentile, γ, is 0.64.


class MockExamples:
    def __init__(self, dummy_video_indices=()):
        self.dummy_video_indices = list(dummy_video_indices)
        self.target = {"weight": np.ones(PAIR_COUNT)}

    def __len__(self):
        return PAIR_COUNT

    def mask_video(self, mask):
        return MockExamples(np.flatnonzero(mask).tolist())


class MockTrainer:
    """Records which pairs have the dummy video in each stage. A review has confirmed pair 2."""

    model = None
    loss = None

    def __init__(self, ratios_by_round):
        self.train = MockExamples()
        self.trusted = np.arange(PAIR_COUNT) == 2
        self.dummy_video_indices = {}
        self._ratios = iter(ratios_by_round)

    def fit(self, stage_name, examples):
        self.dummy_video_indices[stage_name] = examples.dummy_video_indices
        return SimpleNamespace(weights=stage_name)

    def per_label(self, function, weights, examples):
        return np.array(next(self._ratios))


def make_trainer(last_ratio=3):
    """Returns a trainer in whose third round pair 3 has the ratio `last_ratio`."""
    return MockTrainer([FIRST_RATIOS, [9, 0.5, 0.5, 3, 4], [0.1, 0.1, 0.1, last_ratio, 4]])


@pytest.mark.parametrize("last_ratio", [3, 0.5])
def test_self_paced_masks_videos_below_first_threshold(last_ratio):
    trainer = make_trainer(last_ratio)
    weights, audit = train_self_paced(trainer, share=0.15, max_rounds=3)
    assert trainer.dummy_video_indices == {"round1": [], "round2": [0], "round3": [0, 1]}
    assert weights == "round3"
    assert audit.action.tolist() == ["blanked"] * 2 + ["kept"] * 3
    assert audit.suspicion == pytest.approx(-np.log(FIRST_RATIOS))


@pytest.mark.parametrize(("last_ratio", "expects_warning"), [(3, False), (0.5, True)])
def test_self_paced_warns_if_not_converged(last_ratio, expects_warning, caplog):
    train_self_paced(make_trainer(last_ratio), share=0.15, max_rounds=3)
    has_warning = "not converged at config.method.max_rounds=3: 1 pairs" in caplog.text
    assert has_warning == expects_warning
