"""Tests of the constant baselines of a model card, against scores that are worked out by hand."""

import numpy as np
import pytest

from core_jax.dataset import Split
from core_jax.schema import Moment, Pair
from vidsift.sharing.baselines import fit_constant_baseline


def make_split(labels, duration=10.0):
    indices = np.zeros(len(labels), int)
    return Split("", ["v"], np.array([duration]), np.ones(1, int), labels, indices, None, None)


def test_constant_window_is_chosen_on_training_labels_and_scaled_to_video():
    windows = [(2, 4), (2, 4), (8, 10)]
    train = make_split([Moment(qid, "v", "", (window,)) for qid, window in enumerate(windows)])
    baseline = fit_constant_baseline(train)
    assert baseline.description == "the window from 20% to 40% of each video"
    test = make_split([Moment(0, "v", "", ((20, 60),))], duration=100.0)
    assert baseline.score_split("moments", test)["mIoU"] == pytest.approx(50)


@pytest.mark.parametrize("options", [(), ("x", "y", "z")])
def test_constant_answer_is_most_frequent_in_training(options):
    def make_pairs(answers):
        pairs = [Pair(qid, "v", "", answer, options=options) for qid, answer in enumerate(answers)]
        return make_split(pairs)

    baseline = fit_constant_baseline(make_pairs("xyy"))
    assert baseline.score_split("qa", make_pairs("xxyz"))["accuracy"] == 25


def test_constant_saliency_ranks_clips_in_order():
    split = make_split([Moment(0, "v", "", fields={"saliency_scores": [1, 1, 0, 0]})])
    assert fit_constant_baseline(split).score_split("moments", split)["HL-mAP"] == 100
