"""Creates the Linen or NNX model of a config, with the arguments that depend on the data."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any

from flax.core import FrozenDict

from core_jax.data.preprocessing import Preprocessor, UnscaledFeatures
from core_jax.errors import UserError
from core_jax.modeling.contract import MODEL_CONTRACT, report_contract_errors
from core_jax.modeling.modes import get_mode_fields
from core_jax.schema import DatasetMetadata
from core_jax.task import Task, Untrained


def select_data_derived_fields(
    model_class: Any,
    settings: Mapping[str, Any],
    task: Task,
    preprocessor: Preprocessor,
    metadata: DatasetMetadata,
) -> dict[str, Any]:
    """Returns the arguments of `model_class` that the data determines and `settings` does not.

    Args:
        model_class: The model's class.
        settings: The fields of `config.model`, without its name.
        task: The run's task.
        preprocessor: The run's input transformations.
        metadata: How the training dataset's features were computed.

    Raises:
        UserError: If `model_class` is not a model, or has a required argument with no value.
    """
    parameters = _get_constructor_parameters(model_class)
    required_names = [
        name
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    values: dict[str, Any] = {
        "vocabulary": len(preprocessor.vocabulary),
        "streams": FrozenDict(metadata.stream_column_ranges),
        "unscaled": UnscaledFeatures(
            preprocessor.video_standardizer,
            preprocessor.text_standardizer,
            metadata.aligned_columns,
        ),
        **task.get_model_sizes(),
    }
    input_sizes = {
        "clip_count": preprocessor.clip_count,
        "clip_width": len(preprocessor.video_standardizer.mean),
        "text_width": metadata.text_width,
        "token_width": metadata.token_width,
    }
    # With a default, such a name is likely to be the size of one of the model's own layers.
    values |= {name: size for name, size in input_sizes.items() if name in required_names}
    fields = {
        name: value for name, value in values.items() if name in parameters and name not in settings
    }
    supplied_names = {*fields, *settings, "rngs"}
    if not _is_nnx_class(model_class):
        supplied_names |= get_mode_fields(model_class, training=False).keys()
    if missing_names := [name for name in required_names if name not in supplied_names]:
        raise UserError(
            f"{model_class.__name__} needs a value for {', '.join(missing_names)}: set it in "
            "config.model. These arguments are filled in from the data: "
            f"{', '.join(values | input_sizes)}."
        )
    return fields


def create_model(model_class: Any, arguments: Mapping[str, Any]) -> Any:
    """Returns `model_class(**arguments)` in evaluation mode. An NNX class is adapted to Linen."""
    if _is_nnx_class(model_class):
        from core_jax.modeling.nnx_adapter import NnxAdapter

        return NnxAdapter(functools.partial(model_class, **arguments))
    with report_contract_errors(model_class.__name__, MODEL_CONTRACT):
        return model_class(**{**arguments, **get_mode_fields(model_class, training=False)})


def _is_nnx_class(model_class: type) -> bool:
    """Returns whether `model_class` is an NNX module, without the slow import of NNX."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and issubclass(model_class, nnx.Module)


def _get_constructor_parameters(model_class: Any) -> dict[str, inspect.Parameter]:
    """Returns the parameters of the constructor of `model_class`, or raises `UserError`."""
    is_model_class = inspect.isclass(model_class) and (
        _is_nnx_class(model_class)
        or isinstance(model_class, Untrained)
        or (dataclasses.is_dataclass(model_class) and hasattr(model_class, "apply"))
    )
    if not is_model_class:
        name = getattr(model_class, "__name__", f"an instance of {type(model_class).__name__}")
        raise UserError(
            f"config.model.name must be a Flax module's class, and is {name}.\n{MODEL_CONTRACT}"
        )
    _, *parameters = inspect.signature(model_class.__init__).parameters.items()
    return dict(parameters)
