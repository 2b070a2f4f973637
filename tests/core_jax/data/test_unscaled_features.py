import numpy as np

from core_jax.data.preprocessing import Standardizer, UnscaledFeatures
from tests.helpers.tiny_runs import assert_close, make_random_batch


def test_cosine_uses_vectors_before_standardization():
    batch = make_random_batch([1, 0, 1])
    batch = batch._replace(clips=batch.clips + 1)
    video_standardizer = Standardizer.fit(batch.clips[0] * 3 + 1)
    text_standardizer = Standardizer.fit(batch.sentence * 2 - 1)
    standardized_batch = batch._replace(
        clips=video_standardizer(batch.clips), sentence=text_standardizer(batch.sentence)
    )
    unscaled = UnscaledFeatures(video_standardizer, text_standardizer, slice(1, 6))

    clips = batch.clips[1, :, 1:]
    text = batch.sentence[2] - 0.8 * text_standardizer.mean
    expected = clips @ text / np.linalg.norm(clips, axis=1) / np.linalg.norm(text)
    assert_close(unscaled.cosine(standardized_batch, 0.8)[2], expected)


def test_get_bounded_clips_limits_large_magnitude_stream():
    standardizer = Standardizer(np.array([0.5, -30.0]), np.array([0.25, 5.0]))
    batch = make_random_batch([0])._replace(clips=np.array([[[1.0, 3.0]]]))
    clips = UnscaledFeatures(standardizer, standardizer).get_bounded_clips(batch)
    assert_close(clips, np.array([[[0.75, -0.5]]]))
