"""Loads a config by name or from a file, applies overrides, and validates it.

`vidsift.config_resolution` turns a loaded config into the values that a run trains with. Neither
module imports JAX.
"""

import ast
import contextlib
import difflib
import functools
import importlib
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from core_jax.data.tokenizers import TOKENIZERS
from core_jax.errors import UserError
from vidsift.configs.common import COMMON_FIELDS, REQUIRED_PLACEHOLDER
from vidsift.runs import user_code
from vidsift.runs.directory import flatten_config
from vidsift.task_registry import TASK_REGISTRY, get_task_name

# Groups that accept any additional field, as an argument of the Optax function that they name.
OPEN_GROUP_PREFIXES = ("optimizer.", "schedule.")
# Groups whose fields are checked against the signature of the class or function that they name.
COMPONENT_GROUPS = ("model", "method", "loss")
PRECISION_NAMES = ("auto", "float32", "tensorfloat32", "bfloat16")
_BOOLEANS_BY_TEXT = {"true": True, "1": True, "false": False, "0": False}


class ValueRange(NamedTuple):
    """The inclusive bounds of a numeric config field."""

    minimum: float = 0
    maximum: float = math.inf


_POSITIVE = ValueRange(minimum=1)
_BELOW_ONE = ValueRange(maximum=0.99)
_AT_MOST_ONE = ValueRange(maximum=1)
# The ranges of built-in fields. None means unchecked. A field that is not listed must be finite and
# non-negative.
FIELD_RANGES: dict[str, ValueRange | None] = {
    "accumulation_steps": _POSITIVE,
    "answers": _POSITIVE,
    "clips": ValueRange(0, 500),
    "ema_decay": ValueRange(maximum=0.999_999),
    "epochs": ValueRange(1, 10_000),
    "eval_batch_size": _POSITIVE,
    "group_size": _POSITIVE,
    "max_batch_size": _POSITIVE,
    "min_steps_per_epoch": _POSITIVE,
    "resident_gb": None,
    "view": None,
    "decode.overlap": _AT_MOST_ONE,
    "decode.windows": _POSITIVE,
    "labels.blank": _BELOW_ONE,
    "labels.drop": _BELOW_ONE,
    "labels.fraction": _AT_MOST_ONE,
    "labels.spoil": _BELOW_ONE,
    "method.forget_rate": _BELOW_ONE,
    "method.frames": ValueRange(1, 4096),
    "method.max_rounds": _POSITIVE,
    "method.momentum": _BELOW_ONE,
    "method.ramp_up": _AT_MOST_ONE,
    "method.ratio": _BELOW_ONE,
    "method.share": _BELOW_ONE,
    "method.step": _POSITIVE,
    "method.trust": _AT_MOST_ONE,
    "model.attention_width": _POSITIVE,
    "model.decoder_layers": _POSITIVE,
    "model.dropout": _BELOW_ONE,
    "model.fusion_width": _POSITIVE,
    "model.heads": _POSITIVE,
    "model.hops": _POSITIVE,
    "model.input_dropout": _BELOW_ONE,
    "model.input_width": _POSITIVE,
    "model.joint_width": _POSITIVE,
    "model.levels": _POSITIVE,
    "model.members": _POSITIVE,
    "model.memories": _POSITIVE,
    "model.neighbours": _POSITIVE,
    "model.queries": _POSITIVE,
    "model.text_dropout": _BELOW_ONE,
    "model.width": _POSITIVE,
    "model.word_width": _POSITIVE,
}


def load_config(spec: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Returns a built-in config or that of a Python file, with overrides applied.

    Args:
        spec: `NAME[:OPTIONS]` or `FILE.py[:OPTIONS]`, such as `qa:e_ss,self_paced`. The options are
            passed to the module's `get_config`.
        overrides: Values by dotted field name. A string is parsed as the type of its field.

    Raises:
        UserError: If the config, an option or a field is unknown, or a value has the wrong type.
    """
    name, _, options = spec.partition(":")
    if name.lower() in TASK_REGISTRY:
        module = importlib.import_module(f"vidsift.configs.{name.lower()}")
    elif name.endswith(".py"):
        module = user_code.load_config_file(Path(name))
    else:
        raise UserError(
            f"no config called {name!r}{_format_suggestion(name, TASK_REGISTRY)}. "
            f"Use {' or '.join(TASK_REGISTRY)}, or the path of a .py file."
        )
    if not hasattr(module, "get_config"):
        raise UserError(f"{name} does not define get_config()")
    config = module.get_config(options) if options else module.get_config()
    for field, value in (overrides or {}).items():
        _apply_override(config, field, value)
    # Cache the sources now, so that a run records the code that was loaded and not a later edit.
    user_code.collect_user_sources(config.to_dict())
    return config


def validate_config(config: Mapping[str, Any]) -> None:
    """Checks the field names and values of `config`, a nested dict as from `ConfigDict.to_dict`.

    Raises:
        UserError: If a field is unknown or missing, or has a value that no run could use.
    """
    task_name = get_task_name(config.get("task"))
    if task_name not in TASK_REGISTRY:
        raise UserError(
            f"config.task must be {' or '.join(TASK_REGISTRY)}, or a Task whose `name` is one of "
            "those. Start from a built-in config."
        )
    fields = flatten_config(config)
    builtin_fields = flatten_config(load_config(task_name).to_dict())
    _validate_field_names(fields, builtin_fields, has_user_task=callable(config["task"]))
    if not config["data"]:
        raise UserError("name a dataset from `vidsift prepare` with --config.data=DIR")
    if config["init_from"] == REQUIRED_PLACEHOLDER:
        raise UserError("this config fine-tunes a run: name it with --config.init_from=DIR")
    if config["precision"] not in PRECISION_NAMES:
        raise UserError(f"config.precision must be one of {', '.join(PRECISION_NAMES)}")
    if config["tokenizer"] not in TOKENIZERS:
        raise UserError("config.tokenizer must be words or one_number")

    for field, value in fields.items():
        group = field.partition(".")[0]
        if group in COMPONENT_GROUPS:
            is_builtin_field = not callable(config[group]["name"])
        else:
            is_builtin_field = field in builtin_fields
        if is_builtin_field and type(value) in (int, float):
            _validate_range(field, value)


def _validate_field_names(
    fields: Collection[str], builtin_fields: Collection[str], has_user_task: bool
) -> None:
    """Raises `UserError` for an unknown or missing field. A user's task may define its own."""
    required_fields = {*COMMON_FIELDS, *(f"{group}.name" for group in COMPONENT_GROUPS)}
    for field in sorted(set(fields) ^ set(builtin_fields)):
        is_argument = field.startswith(OPEN_GROUP_PREFIXES) or (
            field.partition(".")[0] in COMPONENT_GROUPS
        )
        if field not in required_fields and (is_argument or has_user_task):
            continue
        if field in builtin_fields:
            raise UserError(
                f"config.{field} is missing. Start from a built-in config, and change a group's "
                "fields with its update() method."
            )
        raise UserError(f"config.{field} is unknown{_format_suggestion(field, builtin_fields)}")


def _validate_range(field: str, value: float) -> None:
    value_range = FIELD_RANGES.get(field, ValueRange())
    if value_range is None:
        return
    minimum, maximum = value_range
    if not (math.isfinite(value) and minimum <= value <= maximum):
        bounds = f"from {minimum} to {maximum}" if maximum < math.inf else f"at least {minimum}"
        raise UserError(f"config.{field} is {value}, and must be {bounds}")


def _apply_override(config: ConfigDict, field: str, value: Any) -> None:
    """Sets the dotted `field` of `config` to `value`, which is parsed if it is a string."""
    fields = flatten_config(config.to_dict())
    *group_names, name = field.split(".")
    if field not in fields:
        if not field.startswith(OPEN_GROUP_PREFIXES) or len(group_names) != 1:
            raise UserError(f"the config has no field {field!r}{_format_suggestion(field, fields)}")
        config[group_names[0]][name] = _parse_literal(value)
        return
    field_type = type(fields[field])
    try:
        if isinstance(value, str) and field_type is bool:
            value = _BOOLEANS_BY_TEXT[value.lower()]
        elif isinstance(value, str) and field_type in (int, float):
            value = field_type(value)
        functools.reduce(getattr, group_names, config)[name] = value
    except KeyError, TypeError, ValueError:
        raise UserError(
            f"config.{field} takes a value of type {field_type.__name__}, not {value!r}"
        ) from None


def _parse_literal(value: Any) -> Any:
    """Returns the Python literal that the string `value` spells, or else `value` itself."""
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(value.capitalize() if value in ("true", "false") else value)
    return value


def _format_suggestion(name: str, known_names: Collection[str]) -> str:
    """Returns ` (did you mean ...?)` with the closest of `known_names`, or "" if none is close."""
    suffix_matches = [known for known in known_names if known.endswith(f".{name}")]
    matches = suffix_matches or difflib.get_close_matches(name, known_names, n=1)
    return f" (did you mean {matches[0]!r}?)" if matches else ""
