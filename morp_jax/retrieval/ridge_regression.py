"""Closed-form ridge regression from query embeddings to the mean features of their moments.

With texts X and moments Y for n labels, the projection of fold k is

    P_k = (X_kᵀ X_k + λ n I)⁻¹ X_kᵀ Y_k (Σ + ρ mean(diag Σ) I)⁻¹

where X_k and Y_k exclude the labels of fold k, Σ = Yᵀ Y / n, λ is `ridge_penalty`, and ρ is
`whitening_regularizer`. The similarity of a frame v to a query x is then v · (x P_k).
"""

import numpy as np
from jaxtyping import Float, Int


def fit_out_of_fold_projections(
    texts: Float[np.ndarray, "labels text_width"],
    moments: Float[np.ndarray, "labels width"],
    folds: Int[np.ndarray, " labels"],
    ridge_penalty: float,
    whitening_regularizer: float,
    fold_count: int,
) -> Float[np.ndarray, "folds text_width width"]:
    """Returns the projection of each fold, fitted on the labels of all other folds.

    Args:
        texts: Each label's query embedding, of about unit length.
        moments: The centered mean feature of each label's moment.
        folds: Each label's fold index.
        ridge_penalty: λ, the L2 penalty per label.
        whitening_regularizer: ρ, in units of the moments' mean variance.
        fold_count: The number of projections. That of an empty fold is fitted on all labels.
    """
    fold_masks = [folds == fold for fold in range(fold_count)]
    gram_matrices = np.stack([texts[mask].T @ texts[mask] for mask in fold_masks])
    cross_products = np.stack([texts[mask].T @ moments[mask] for mask in fold_masks])
    penalty = ridge_penalty * len(texts) * np.eye(texts.shape[1], dtype=np.float32)
    coefficients = np.linalg.solve(
        gram_matrices.sum(axis=0) - gram_matrices + penalty,
        cross_products.sum(axis=0) - cross_products,
    )
    covariance = moments.T @ moments / len(moments)
    width = len(covariance)
    covariance += (whitening_regularizer * covariance.trace() / width + 1e-12) * np.eye(width)
    return coefficients @ np.linalg.inv(covariance)
