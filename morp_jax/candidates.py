"""The output of every moment model, and the functions that rank its candidate spans.

Unless stated otherwise, a span in this package is (start, end) in fractions of its video.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from core_jax.layers import average_members
from core_jax.temporal_iou import compute_weighted_iou

# The maximum number of pairwise IoU values that are held in memory together.
MAX_IOU_ELEMENTS = 2**24
# The softmax temperature of the `tempered_iou` ranking.
RANKING_TEMPERATURE = 2.0


class Candidates(NamedTuple):
    """Scored spans for each label of a batch.

    An ensemble stacks its members on a leading axis of `logits`, `saliency` and `penalty`.

    Attributes:
        anchors: Fixed spans that are the same for all labels, or None if there are none.
        logits: The score of each candidate.
        regressed: Each label's predicted spans, or None if the anchors are the predictions.
        saliency: A saliency logit for each clip, if the model predicts saliency.
        penalty: A term that the model adds to the loss, if it has one.
    """

    anchors: Float[Array, "candidates 2"] | None
    logits: Float[Array, "*members labels candidates"]
    regressed: Float[Array, "labels candidates 2"] | None = None
    saliency: Float[Array, "*members labels clips"] | None = None
    penalty: Float[Array, "*members labels"] | None = None

    @classmethod
    def of(
        cls,
        spans: Float[Array, "labels candidates 2"],
        logits: Float[Array, "*members labels candidates"],
        saliency: Float[Array, "*members labels clips"] | None = None,
    ) -> Candidates:
        """Returns anchor-free candidates from each label's `spans`, `logits` and `saliency`."""
        return cls(anchors=None, logits=logits, regressed=spans, saliency=saliency)

    def get_predicted_spans(self) -> Float[Array, "labels candidates 2"]:
        """Returns the regressed spans clipped to the video, or the anchors if there are none."""
        if self.regressed is None:
            return jnp.broadcast_to(self.get_reference_spans(), (*self.logits.shape[-2:], 2))
        return jnp.clip(self.regressed, 0, 1)

    def get_reference_spans(self) -> Float[Array, "*labels candidates 2"]:
        """Returns the spans whose IoU with the label is the target of the scores.

        They are the anchors. Without anchors they are the predicted spans, with no gradient.
        """
        if self.anchors is None:
            return jax.lax.stop_gradient(self.get_predicted_spans())
        return self.anchors

    @property
    def has_shared_spans(self) -> bool:
        """Whether all labels have the same predicted spans."""
        return self.regressed is None and self.get_reference_spans().ndim == 2


def compute_candidate_probabilities(candidates: Candidates) -> Float[Array, "labels candidates"]:
    """Returns the softmax of the logits of `candidates`, averaged over any ensemble members."""
    return average_members(jax.nn.softmax(candidates.logits), 2)


def compute_saliency_scores(candidates: Candidates) -> Float[Array, "labels clips"] | None:
    """Returns each clip's saliency from 0 to 1, or None if `candidates` has no saliency."""
    if candidates.saliency is None:
        return None
    return average_members(jax.nn.sigmoid(candidates.saliency), 2)


def compute_expected_iou(candidates: Candidates) -> Float[Array, "labels candidates"]:
    """Returns Σ_j p_j IoU(span_i, span_j) for each span i of `candidates`.

    This is the IoU that span i is expected to score if the moment is span j with probability p_j.
    """

    probabilities = compute_candidate_probabilities(candidates)
    if candidates.has_shared_spans:
        return compute_weighted_iou(candidates.get_reference_spans(), probabilities)
    candidate_count = probabilities.shape[1]
    return jax.lax.map(
        lambda arguments: compute_weighted_iou(*arguments),
        (candidates.get_predicted_spans(), probabilities),
        batch_size=max(MAX_IOU_ELEMENTS // candidate_count**2, 1),
    )


def _compute_tempered_iou(candidates: Candidates) -> Float[Array, "labels candidates"]:
    """Returns the expected IoU with softened probabilities, for an overconfident single network."""
    return compute_expected_iou(candidates._replace(logits=candidates.logits / RANKING_TEMPERATURE))


def _compute_expected_anchor_iou(candidates: Candidates) -> Float[Array, "labels candidates"]:
    """Returns the expected IoU between the anchors, which is how runs of format 1 rank."""
    return compute_expected_iou(candidates._replace(regressed=None))


# The values of `config.decode.ranking`.
RANKING_FUNCTIONS = {
    "probability": compute_candidate_probabilities,
    "expected_iou": compute_expected_iou,
    "tempered_iou": _compute_tempered_iou,
    "expected_iou_of_anchors": _compute_expected_anchor_iou,
}
