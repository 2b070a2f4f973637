import numpy as np

from morp_jax.retrieval.ridge_regression import fit_out_of_fold_projections


def test_fit_out_of_fold_projections_ignores_texts_of_same_fold():
    rng = np.random.default_rng(0)
    texts = rng.normal(size=(30, 4))
    moments = rng.normal(size=(30, 5))
    folds = np.arange(30) % 3
    projections = fit_out_of_fold_projections(texts, moments, folds, 0.01, 3, fold_count=3)
    texts[folds == 0] *= -1
    new_projections = fit_out_of_fold_projections(texts, moments, folds, 0.01, 3, fold_count=3)
    np.testing.assert_allclose(new_projections[0], projections[0], atol=1e-9)
    assert not np.allclose(new_projections[1], projections[1])
