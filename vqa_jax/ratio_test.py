"""The ratio test of Zeng et al. ("Mitigating the Effect of Non-perfect QA Pairs").

    r = L(a, f(v_D, q)) / L(a, f(v, q))

f is the model, (v, q, a) is a training triplet, and v_D is the dummy video, whose features are all
zero. The loss of a correct pair rises when its video is removed, so a small r indicates a pair that
is irrelevant to its video or inconsistent with it.
"""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from flax.core import DenyList
from jaxtyping import Array, Float

from core_jax.batch import DUMMY_VIDEO_ID, Batch
from core_jax.modeling.modes import INSPECTION_COLLECTIONS, apply_model
from core_jax.step import LossFunction, StepContext, Variables
from vqa_jax.evidence import EVIDENCE_TARGET_KEY
from vqa_jax.loss import cross_entropy

# Added to both losses, which the paper does not do. A pair that the question alone answers then
# has r = 1, whereas the ratio of two near-zero losses would be noise.
LOSS_EPSILON = 0.01


def make_dummy_video_batch(batch: Batch) -> Batch:
    """Returns `batch` with every question on one dummy video, which a model encodes only once."""
    return batch._replace(
        clips=jnp.zeros_like(batch.clips[:1]),
        clip_mask=jnp.ones_like(batch.clip_mask[:1]),
        seconds=jnp.zeros(1),
        video_id=jnp.full(1, DUMMY_VIDEO_ID),
        video=jnp.zeros_like(batch.video),
    )


def ratio_test(
    model: nn.Module, weights: Variables, batch: Batch, loss: Callable[..., Array] = cross_entropy
) -> Float[Array, " labels"]:
    """Returns each pair's ratio r = (dummy loss + 0.01) / (original loss + 0.01).

    Args:
        model: The model f, which is applied in evaluation mode.
        weights: Its variables.
        batch: The pairs and their videos.
        loss: The loss L. It receives no evidence target, so only the answer is tested.
    """
    target = {key: value for key, value in batch.target.items() if key != EVIDENCE_TARGET_KEY}

    def compute_loss(inputs: Batch) -> Float[Array, " labels"]:
        sown_collections = DenyList((*weights, *INSPECTION_COLLECTIONS))
        outputs, sown = apply_model(model, weights, inputs, mutable=sown_collections)
        context = StepContext.for_evaluation(weights, inputs, sown)
        return LossFunction(loss)(outputs, target, context=context)

    dummy_batch = make_dummy_video_batch(batch)
    original_loss = compute_loss(batch)
    dummy_loss = compute_loss(dummy_batch)
    return (dummy_loss + LOSS_EPSILON) / (original_loss + LOSS_EPSILON)
