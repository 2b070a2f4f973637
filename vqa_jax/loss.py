"""The QA loss and the answer probabilities, both computed from a model's logits.

An ensemble stacks the logits of its members on a leading axis.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from core_jax.errors import UserError
from core_jax.layers import average_members
from core_jax.mesh import shardable
from core_jax.task import get_prediction
from vqa_jax.defaults import CrossEntropyHyperparameters
from vqa_jax.evidence import EVIDENCE_TARGET_KEY, GroundedOutputs, compute_evidence_loss

AnswerLogits = Float[Array, "*members labels answers"]


@shardable
def cross_entropy(
    outputs: Any, target: dict[str, Array], evidence: float = CrossEntropyHyperparameters.evidence
) -> Any:
    """Returns the negative log probability of each true answer: L(a, f(v, q)) in Zeng et al.

    An ensemble's loss is the mean of its members' losses, so the members train independently.

    Args:
        outputs: The model's logits, or outputs that contain them as `prediction`.
        target: `target["answer"]` is each label's class or option index. It is -1 for an answer
            outside the answer vocabulary, whose loss is 0.
        evidence: The weight of the evidence loss of `vqa_jax.evidence`.

    Returns:
        An array of shape `[labels]`. If `target` has evidence and `outputs` are `GroundedOutputs`,
        the result is instead a dict of two such terms, `answer` and `evidence`.

    Raises:
        UserError: If the questions have options, and the model does not score them.
    """
    logits: AnswerLogits = get_prediction(outputs)
    if not logits.shape[-1]:
        raise UserError("these questions have options: the model must score `batch.options`")
    answer_ids = target["answer"]
    log_likelihood = jax.nn.log_softmax(logits)[..., jnp.arange(logits.shape[-2]), answer_ids]
    answer_loss = jnp.where(answer_ids < 0, 0, -average_members(log_likelihood, 1))
    if EVIDENCE_TARGET_KEY not in target or not isinstance(outputs, GroundedOutputs):
        return answer_loss
    evidence_loss = compute_evidence_loss(outputs, answer_ids, target[EVIDENCE_TARGET_KEY])
    return {"answer": answer_loss, "evidence": evidence * evidence_loss}


def compute_answer_probabilities(outputs: Any) -> Float[Array, "labels answers"]:
    """Returns the softmax of the logits in `outputs`, averaged over an ensemble's members."""
    return average_members(jax.nn.softmax(get_prediction(outputs)), 2)
