"""Every difference between the stored formats of a run. It does not import JAX.

A run keeps the format version with which it was created. The `migrate_` functions convert its files
to the current form as they are read, and `FormatFeatures` describes how training differs when such
a run is resumed. Other modules do not compare a run's version number.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from core_jax.audit import OPTION_SEPARATOR
from core_jax.io.option_parsing import OPTION_LETTERS

# The behavior of a run of any format in the config fields that it does not record.
UNRECORDED_CONFIG_FIELDS = {
    "freeze": "",
    "allow_new_inputs": False,
    "accumulation_steps": 1,
    "ema_decay": 0.0,
    "augment_batch": None,
    "log_every_steps": 0,
    "trackers": [],
    "profile_steps": 0,
}
# The behavior of format 1 in config fields that were added later, for a config that lacks them.
FORMAT_1_CONFIG_DEFAULTS = {"labels.blank": 0.0, "seeds_of": "", "metric": "", "patience": 0}
# These replace the config's values, so that a run of format 1 resumes as it started.
FORMAT_1_CONFIG_OVERRIDES = {"labels.spoil_val": False, "tokenizer": "format_1"}
# The same for a moment retrieval run of format 1 or 2, which did not split long videos.
FORMAT_2_CONFIG_OVERRIDES = {"view": -1.0, "clips_per_moment": 0.0}
# Format 1 hashed the config file with its comments, and copied it only after training. If there is
# no copy, that hash is kept among the code digests under this key.
FORMAT_1_CONFIG_DIGEST_KEY = "its config file"

# For each built-in model, the config defaults of format 2 that format 3 changed or added.
FORMAT_2_MODEL_DEFAULTS: dict[str, dict[str, Any]] = {
    "span": {
        "model.members": 4,
        "model.width": 64,
        "model.dropout": 0.3,
        "model.text_dropout": 0.3,
        "model.modulation": 0.0,
        "model.saliency": False,
        "model.reconstruction": 0.0,
        "model.relative": False,
        "model.cosine": False,
        "epochs": 30,
        "optimizer.learning_rate": 4e-3,
        "optimizer.weight_decay": 1.0,
    },
    "simbase": {"model.unit_clips": False, "decode.ranking": "probability"},
    "detr": {"model.relative": False},
    "attend": {
        "model.members": 2,
        "model.width": 256,
        "model.peaks": False,
        "clips": 16,
        "group_size": 10,
    },
}
FORMAT_2_METHOD_DEFAULTS = {"method.contrast": "means"}

# The values that a built-in model took for fields that a stored run's config lacks. New runs record
# every field, so this table must not follow later changes to the defaults.
UNRECORDED_MODEL_FIELDS: dict[str, dict[str, Any]] = {
    "span": {
        "members": 4,
        "width": 64,
        "dropout": 0.3,
        "input_dropout": 0.65,
        "text_dropout": 0.3,
        "modulation": 0.0,
        "saliency": False,
        "reconstruction": 0.0,
        "relative": False,
        "cosine": False,
    },
    "simbase": {"fusion_width": 768, "width": 128, "levels": 6, "unit_clips": False},
    "detr": {
        "width": 64,
        "heads": 4,
        "fusion_layers": 1,
        "encoder_layers": 1,
        "decoder_layers": 2,
        "queries": 10,
        "dropout": 0.1,
        "input_dropout": 0.5,
        "text_dropout": 0.3,
        "relative": False,
    },
    "search": {"similarity": 1.5, "motion": 0.5, "peak": 0.8, "typical": 10.0},
    "attend": {
        "members": 2,
        "width": 256,
        "dropout": 0.5,
        "input_dropout": 0.5,
        "text_dropout": 0.1,
        "peaks": False,
    },
    "e_mn": {"width": 500, "hops": 3, "memories": 500},
    "e_vqa": {"word_width": 200, "width": 512, "joint_width": 1024, "dropout": 0.5},
    "e_sa": {"word_width": 468, "width": 512, "attention_width": 128, "dropout": 0.5},
    "e_ss": {"input_width": 500, "width": 1000},
    "retrieval": {"neighbours": 10},
}
# A config may give a built-in model as its class. These are the classes whose defaults changed.
_MODEL_NAMES_BY_CLASS_PATH = {
    "morp_jax.models.span:Span": "span",
    "morp_jax.models.simbase:SimBase": "simbase",
    "vqa_jax.models.attend:Attend": "attend",
}


class FormatFeatures(NamedTuple):
    """What a format version records, and how its runs are trained.

    Attributes:
        has_code_digests: The manifest has a digest of each source file that the run depends on.
        has_audit_jsonl: `audit.jsonl` is written beside `audit.csv`.
        hashes_review_verdicts: The digest of `labels.review` covers its verdicts, not its text.
        has_current_defaults: The config defaults were not those of `FORMAT_2_MODEL_DEFAULTS`.
        uses_label_defaults: Some config defaults depend on the type of the training labels.
        extends_vocabulary: Fine-tuning appends new words and answers to the pretrained ones, and
            the vocabulary has the tokens that distinguish a question's options.
        chunks_qa_videos: Video QA splits long videos into chunks.
    """

    has_code_digests: bool
    has_audit_jsonl: bool
    hashes_review_verdicts: bool
    has_current_defaults: bool
    uses_label_defaults: bool
    extends_vocabulary: bool
    chunks_qa_videos: bool


def get_format_features(format_version: int) -> FormatFeatures:
    """Returns the features of runs of `format_version`."""
    return FormatFeatures(
        has_code_digests=format_version >= 2,
        has_audit_jsonl=format_version >= 2,
        hashes_review_verdicts=format_version >= 2,
        has_current_defaults=format_version >= 3,
        uses_label_defaults=format_version >= 4,
        extends_vocabulary=format_version >= 4,
        chunks_qa_videos=format_version >= 4,
    )


def migrate_manifest(
    stored: Mapping[str, Any], config_copy_digests: Mapping[str, str]
) -> dict[str, Any]:
    """Returns the content of a `run.json` in the current form.

    Args:
        stored: The parsed file.
        config_copy_digests: The source digest of the run's copy of its config file, by file name.
            It is empty if there is no copy, and only format 1 uses it.
    """
    migrated = dict(stored)
    migrated["config"] = migrate_config(stored["config"], stored["format_version"])
    migrated["inputs"] = dict(stored["inputs"])
    config_file_hash = migrated["inputs"].pop("config file", None)
    if config_file_hash:
        migrated["code"] = config_copy_digests or {FORMAT_1_CONFIG_DIGEST_KEY: config_file_hash}
    return migrated


def migrate_config(config: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Returns `config` with the values that a run of `format_version` used but did not record."""
    model_name = get_builtin_model_name(config["model"]["name"])
    unrecorded_fields = UNRECORDED_MODEL_FIELDS.get(model_name, {})
    defaults = {f"model.{name}": value for name, value in unrecorded_fields.items()}
    defaults |= UNRECORDED_CONFIG_FIELDS
    overrides: dict[str, Any] = {}
    if format_version <= 2:
        defaults |= FORMAT_2_MODEL_DEFAULTS.get(config["model"]["name"], {})
        if config["loss"]["name"] in ("softmax", "iou"):
            defaults["loss.saliency"] = 1.0
    if format_version == 1:
        defaults |= FORMAT_1_CONFIG_DEFAULTS
        overrides |= FORMAT_1_CONFIG_OVERRIDES
    if format_version <= 2 and "decode" in config:
        overrides |= FORMAT_2_CONFIG_OVERRIDES
    absent_fields = {
        field: value for field, value in defaults.items() if _get_field(config, field) is None
    }
    return _replace_fields(config, absent_fields | overrides)


def get_builtin_model_name(stored_name: Any) -> Any:
    """Returns the preset name for the `module:Class` of a built-in model, or else `stored_name`."""
    return _MODEL_NAMES_BY_CLASS_PATH.get(stored_name, stored_name)


def get_unrecorded_inherited_fields(model_class: Any) -> dict[str, Any]:
    """Returns the `UNRECORDED_MODEL_FIELDS` that `model_class` inherits from a built-in model.

    Fields for which a subclass sets its own default are omitted. For any other model, including
    one that is given by name, the result is empty.
    """
    overridden_names: set[str] = set()
    for base in getattr(model_class, "__mro__", ()):
        model_name = _MODEL_NAMES_BY_CLASS_PATH.get(f"{base.__module__}:{base.__qualname__}")
        if model_name:
            fields = UNRECORDED_MODEL_FIELDS[model_name]
            return {name: value for name, value in fields.items() if name not in overridden_names}
        overridden_names |= vars(base).keys()
    return {}


def restore_previous_defaults(
    config: dict[str, Any],
    stored_config: dict[str, Any],
    current_defaults: Mapping[str, Any],
    field_prefixes: tuple[str, ...] = ("",),
) -> dict[str, Any]:
    """Returns `config` with format 2's default in each field where `stored_config` has that.

    Args:
        config: The requested config. Only fields that equal their current default change.
        stored_config: The config of the run that is resumed or fine-tuned.
        current_defaults: The current defaults for the model and method, by dotted field name.
        field_prefixes: Only fields whose names start with one of these change.
    """
    previous_defaults: dict[str, Any] = dict(FORMAT_2_METHOD_DEFAULTS)
    if config["model"]["name"] == stored_config["model"]["name"]:
        previous_defaults |= FORMAT_2_MODEL_DEFAULTS.get(config["model"]["name"], {})
    restored_fields = {
        field: previous_default
        for field, previous_default in previous_defaults.items()
        if field.startswith(field_prefixes)
        and field in current_defaults
        and _get_field(stored_config, field) == previous_default
        and _get_field(config, field) == current_defaults[field]
    }
    return _replace_fields(config, restored_fields)


def migrate_inputs(stored: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Converts `stored`, an `inputs.json` of `format_version`, in place and returns it."""
    if format_version == 1:
        stored["preprocessor"]["tokenizer"] = FORMAT_1_CONFIG_OVERRIDES["tokenizer"]
        stored["preprocessor"]["fields"] = {}
        if stored["task"].get("ranking") == "expected_iou":
            stored["task"]["ranking"] = "expected_iou_of_anchors"
    if format_version <= 2 and "ranking" in stored["task"]:
        stored["task"] |= {"view": stored["longest"], "whole": 1.5 * stored["longest"]}
    return stored


def migrate_audit_options(stored: str | list[str] | None) -> list[str]:
    """Returns the options of an audit row as a list, with each option at its letter's index.

    Older rows have the text of the `audit.csv` cell. `A. red | C. green` gives
    `["red", "", "green"]`.
    """
    if not stored:
        return []
    if not isinstance(stored, str):
        return stored
    options: list[str] = []
    for part in stored.split(OPTION_SEPARATOR):
        letter_index = OPTION_LETTERS.find(part[0]) if part[1:3] == ". " else -1
        if letter_index >= len(options):
            options += [""] * (letter_index - len(options))
            options.append(part[3:])
        elif 0 < len(options) < len(OPTION_LETTERS):
            options[-1] += OPTION_SEPARATOR + part  # The option's text contains the separator.
        else:
            options.append(part)  # Options after Z have no letter.
    return options


def _get_field(config: dict[str, Any], field: str) -> Any:
    """Returns the value of the dotted `field`, or None if it is absent."""
    group, _, name = field.rpartition(".")
    return (config[group] if group else config).get(name)


def _replace_fields(config: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of `config` with `values` at their dotted names. Key order is preserved."""
    config = dict(config)
    for field, value in values.items():
        group, _, name = field.rpartition(".")
        if group:
            config[group] = config[group] | {name: value}
        else:
            config[name] = value
    return config
