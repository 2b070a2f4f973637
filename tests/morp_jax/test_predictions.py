import numpy as np
import pytest

from morp_jax.predictions import MomentPrediction, Result


@pytest.mark.parametrize(
    ("duration", "expected_boundaries"),
    [(5.9, [0, 2, 4, 5.9]), (6.0, [0, 2, 4, 6]), (4.0001, [0, 2, 4.0001]), (0.5, [0, 0.5])],
)
def test_result_clips_cover_video(duration, expected_boundaries):
    prediction = MomentPrediction(np.zeros((0, 3)), None, saliency=np.arange(8) / 8)
    result = Result.from_prediction(prediction, duration, max_window_count=1, clip_seconds=2.0)
    assert [clip.start for clip in result.clips] == expected_boundaries[:-1]
    assert [clip.end for clip in result.clips] == expected_boundaries[1:]
    assert result.highlights(1) == result.clips[-1:]
