import numpy as np

from morp_jax.retrieval.retriever import Retriever, iterate_curve_blocks

# What `weights.msgpack` holds in a run of format 3.
FORMAT_3_ARRAYS = {
    "text_centre": np.zeros(2),
    "projection": np.ones((3, 4)),
    "centre": np.zeros(4),
    "background": np.zeros((0, 4)),
    "grain": 1.5,
    "calibration": np.array([1.0, 0, 0]),
}


def test_to_arrays_uses_stored_keys():
    arrays = Retriever.from_arrays(FORMAT_3_ARRAYS).to_arrays()
    assert list(arrays) == [*FORMAT_3_ARRAYS, "miss_rate", "can_skip_chunks", "can_skip_videos"]
    assert all(arrays[key] is value for key, value in FORMAT_3_ARRAYS.items())


def test_format_3_retriever_has_no_chunk_limit_or_minimum_weight():
    retriever = Retriever.from_arrays(FORMAT_3_ARRAYS)
    logits = np.linspace(-20, 20, 500)
    assert len(retriever.select_chunks(logits / 20)) == 500
    assert not retriever.can_skip_videos
    np.testing.assert_allclose(retriever.compute_weights(logits, 1), 1 / (1 + np.exp(-logits)))


def test_iterate_curve_blocks_bounds_block_size(monkeypatch):
    monkeypatch.setattr("morp_jax.retrieval.retriever.MAX_BLOCK_ELEMENTS", 20)
    rows, query_embeddings = np.random.default_rng(0).normal(size=(2, 7, 3))
    blocks = list(iterate_curve_blocks(rows, query_embeddings))
    assert max(block.size for block in blocks) <= 20
    np.testing.assert_allclose(np.hstack(blocks), rows @ query_embeddings.T)
