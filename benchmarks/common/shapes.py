"""Random batches of the papers' sizes, and a count of the FLOPs in a traced step."""

import dataclasses
from collections import Counter
from typing import Any

import jax
import numpy as np

from core_jax.batch import Batch
from core_jax.modeling.model_cost import iterate_products
from core_jax.products import BFLOAT16_DOT_ALGORITHM


@dataclasses.dataclass(frozen=True)
class InputSizes:
    """The sizes of a model's inputs. The defaults are the papers'.

    Attributes:
        feature_width: The width of the clip, sentence and token features.
        vocabulary_size: The number of distinct word IDs.
        answer_count: The number of answer classes.
        word_count: The words in each text. The default is the mean length of a question.
        label_count: The labels in a batch, or 0 for the config's `max_batch_size`.
    """

    feature_width: int = 768
    vocabulary_size: int = 5000
    answer_count: int = 1000
    word_count: int = 11
    label_count: int = 0


PAPER_SIZES = InputSizes()


def make_random_batch(
    sizes: InputSizes, label_count: int, labels_per_video: float, clip_count: int
) -> Batch:
    """Returns a seeded random batch without padding, with targets for both tasks.

    Args:
        sizes: The sizes of the features and texts.
        label_count: The number of labels.
        labels_per_video: The mean number of consecutive labels that refer to one video.
        clip_count: The number of clips in each video.
    """
    rng = np.random.default_rng(0)
    video_indices = (np.arange(label_count) / labels_per_video).astype(np.int32)
    video_count = int(video_indices[-1]) + 1
    text_shape = (label_count, sizes.word_count)
    fields: dict[str, Any] = {
        "clips": rng.standard_normal((video_count, clip_count, sizes.feature_width), np.float32),
        "clip_mask": np.ones((video_count, clip_count), bool),
        "seconds": np.full(video_count, 30, np.float32),
        "video_id": np.arange(video_count, dtype=np.int32),
        "video": video_indices,
        "label_id": np.arange(label_count, dtype=np.int32),
        "mask": np.ones(label_count, bool),
        "words": rng.integers(1, sizes.vocabulary_size, text_shape, np.int32),
        "sentence": rng.standard_normal((label_count, sizes.feature_width), np.float32),
        "tokens": rng.standard_normal((*text_shape, sizes.feature_width), np.float32),
        "token_mask": np.ones(text_shape, bool),
        "target": {
            "windows": np.sort(rng.random((label_count, 1, 2), np.float32)),
            "answer": rng.integers(sizes.answer_count, size=label_count, dtype=np.int32),
        },
    }
    return Batch(**fields)


def count_flops_by_precision(jaxpr: Any) -> Counter[str]:
    """Returns the FLOPs of the products and convolutions in `jaxpr`, excluding dead code.

    The keys are the precisions that a GPU would use: "bfloat16", "tensorfloat32" and "float32".
    """
    flops = Counter[str]()
    for equation, flop_count in iterate_products(jaxpr):
        flops[_get_gpu_precision(equation)] += flop_count
    return flops


def _get_gpu_precision(equation: Any) -> str:
    """Returns the precision in which a GPU multiplies the operands of `equation`."""
    if all(operand.aval.dtype == "bfloat16" for operand in equation.invars):
        return "bfloat16"
    precision = equation.params["precision"]
    bfloat16_algorithms = (BFLOAT16_DOT_ALGORITHM, jax.lax.DotAlgorithmPreset.BF16_BF16_F32)
    # A convolution ignores the dot algorithm.
    if precision in bfloat16_algorithms and equation.primitive.name == "dot_general":
        return "bfloat16"
    return "float32" if precision == (jax.lax.Precision.HIGHEST,) * 2 else "tensorfloat32"
