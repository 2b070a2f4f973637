"""Turns an exception in a model, a loss or an augmentation into a message with its contract."""

import contextlib
import sysconfig
import textwrap
import traceback
from collections.abc import Iterator
from pathlib import Path

from core_jax.errors import UserError

MODEL_CONTRACT = (
    "A model is a subclass of flax.linen.Module or flax.nnx.Module whose `__call__(self, batch)` "
    "takes a core_jax.batch.Batch, and optionally `train`. `batch.clips` is [videos, clips, width] "
    "and the text is [labels, ...], so gather each label's video with `[batch.video]`. It runs "
    "under jax.jit. In evaluation it must not use dropout, update a variable or read a training "
    "target."
)
LOSS_CONTRACT = (
    "A loss is called as `loss(outputs, target, **settings)`, with `params` and `context` if it "
    "declares them. It returns one value for each label, a scalar, or a dict of such terms."
)
AUGMENTATION_CONTRACT = (
    "config.augment_batch is a pure function `(key, batch)` that runs under jax.jit and returns a "
    "core_jax.batch.Batch, such as `batch._replace(clips=...)`."
)
MAX_CAUSE_LENGTH = 400
_LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))


@contextlib.contextmanager
def report_contract_errors(description: str, contract: str) -> Iterator[None]:
    """Raises any exception of the block as a `UserError`, with its source line and `contract`.

    Args:
        description: What the block runs, such as "MyModel, in training".
        contract: The rules that the component must follow.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        # JAX and Flax append explanations and a link to the first paragraph.
        paragraph = str(error).partition("\n\n")[0].partition(" (http")[0]
        cause = textwrap.shorten(paragraph, MAX_CAUSE_LENGTH).rstrip(".")
        raise UserError(
            f"{description}{_format_location(error)}: {type(error).__name__}: {cause}.\n{contract}"
        ) from error


def _format_location(error: Exception) -> str:
    """Returns the file, line and code of the innermost frame of `error` outside any library."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        is_library = frame.filename.startswith((*_LIBRARY_DIRECTORIES, "<"))
        if not is_library and "-packages" not in frame.filename:
            return f", at {frame.filename}:{frame.lineno} (`{frame.line}`)"
    return ""
