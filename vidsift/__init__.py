"""Video question answering and moment retrieval from noisy labels.

Example:
    ```python
    import vidsift

    model = vidsift.load()
    video = model.encode("street.mp4")
    start, end, score = model.find(video, "a red car")[0]
    ```
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from morp_jax.predictions import Result, Window
    from vidsift.config import load_config
    from vidsift.inference.model import Model, load
    from vidsift.inference.video_encoding import Video
    from vidsift.training import build_trainer, train_and_evaluate
    from vqa_jax.answers import Answer

__all__ = [
    "Answer",
    "Model",
    "Result",
    "Video",
    "Window",
    "build_trainer",
    "load",
    "load_config",
    "train_and_evaluate",
]
# The other names of `__all__` are in `vidsift.inference.model`.
_MODULES_BY_NAME = {
    "build_trainer": "vidsift.training",
    "load_config": "vidsift.config",
    "train_and_evaluate": "vidsift.training",
}


def __getattr__(name: str) -> Any:
    """Imports the API on first use, so that commands which do not need JAX start quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'vidsift' has no attribute {name!r}")
    module_name = _MODULES_BY_NAME.get(name, "vidsift.inference.model")
    return getattr(importlib.import_module(module_name), name)


def __dir__() -> list[str]:
    """Lists the names that are not imported yet too, for completion in a notebook."""
    return sorted({*globals(), *__all__})
