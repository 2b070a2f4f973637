"""Strict reading of a model's JSON files.

vidsift reimplements the encoders in JAX, so a setting that it ignored could silently change their
vectors. Every key must therefore be implemented, or be listed as irrelevant. Any other key raises
an error that names it.
"""

import dataclasses
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

from core_jax.errors import UserError
from data_prep.encoders.hub import (
    DEFAULT_PROJECTION_WIDTH,
    TowerName,
    get_tower_defaults,
    read_settings_json,
)
from data_prep.encoders.names import CONTRASTIVE_MODEL_TYPES
from data_prep.encoders.transformer import ACTIVATIONS, TransformerConfig

# Keys of transformers' `config.json` that do not change a tower's output at inference.
_IRRELEVANT_CONFIG_KEYS = """
    _commit_hash _name_or_path architectures model_type transformers_version tokenizer_class
    transformers.js_config dtype torch_dtype use_bfloat16 torchscript tf_legacy_loss
    _attn_implementation _attn_implementation_autoset attn_implementation chunk_size_feed_forward
    output_attentions output_hidden_states output_past return_dict use_cache

    attention_dropout attention_probs_dropout_prob classifier_dropout dropout hidden_dropout_prob
    gradient_checkpointing initializer_factor initializer_range logit_scale_init_value

    _num_labels num_labels id2label label2id finetuning_task problem_type task_specific_params
    tie_encoder_decoder tie_word_embeddings directionality pooler_fc_size pooler_num_attention_heads
    pooler_num_fc_layers pooler_size_per_head pooler_type

    bos_token_id eos_token_id eos_token_ids pad_token_id sep_token_id decoder_start_token_id
    bad_words_ids begin_suppress_tokens diversity_penalty do_sample early_stopping
    encoder_no_repeat_ngram_size exponential_decay_length_penalty forced_bos_token_id
    forced_eos_token_id length_penalty max_length min_length no_repeat_ngram_size num_beam_groups
    num_beams num_return_sequences output_scores prefix remove_invalid_values repetition_penalty
    return_dict_in_generate suppress_tokens temperature top_k top_p typical_p
""".split()  # noqa: SIM905
# Keys of `config.json` for which only one value is implemented.
_FIXED_CONFIG_VALUES = {
    "add_cross_attention": False,
    "is_decoder": False,
    "is_encoder_decoder": False,
    "num_channels": 3,
    "position_embedding_type": "absolute",
    "pruned_heads": {},
    "vision_use_head": True,
}
_TOWER_SECTION_KEYS = ("text_config", "text_config_dict", "vision_config", "vision_config_dict")


class StrictSettings:
    """A JSON object that records which of its keys were read. A null value counts as absent.

    Args:
        values: The parsed JSON object.
        location: The origin of `values` for error messages, such as "MODEL/config.json".
        defaults: The value of each key that `values` may omit.

    Raises:
        UserError: If `values` is not an object.
    """

    def __init__(
        self, values: Any, location: str, defaults: Mapping[str, Any] | None = None
    ) -> None:
        if not isinstance(values, dict):
            raise UserError(f"{location} must be a JSON object, not {json.dumps(values):.80}")
        present_values = {key: value for key, value in values.items() if value is not None}
        self.location = location
        self._unread_keys = set(present_values)
        self._values = dict(defaults or {}) | present_values

    def get_value(self, key: str, default: Any = None) -> Any:
        """Returns the value of `key` or else `default`, and marks `key` as implemented."""
        self._unread_keys.discard(key)
        return self._values.get(key, default)

    def get_choice(self, key: str, choices: Collection[Any]) -> Any:
        """Returns the value of `key`, which must be in `choices` and defaults to the first."""
        value = self.get_value(key, next(iter(choices)))
        if value not in list(choices):  # The value may be unhashable.
            self.reject_key(key, f"implements only {', '.join(map(json.dumps, choices))}")
        return value

    def get_positive_int(self, key: str, default: int | None = None) -> int:
        """Returns the value of `key` or else `default`, which must be a positive integer."""
        value = self.get_value(key, default)
        if not isinstance(value, int) or value < 1:
            self.reject_key(key, "needs a positive integer")
        return value

    def get_section(self, key: str, defaults: Mapping[str, Any] | None = None) -> StrictSettings:
        """Returns the object under `key` with `defaults`. It is empty if `key` is absent."""
        return StrictSettings(self.get_value(key, {}), f"{self.location}, {key}", defaults)

    def reject_key(self, key: str, reason: str) -> NoReturn:
        """Raises the `UserError` "LOCATION: `key` is VALUE, but vidsift `reason`"."""
        value = json.dumps(self._values.get(key))
        raise UserError(f"{self.location}: {key} is {value:.200}, but vidsift {reason}")

    def reject_unread_keys(self, irrelevant_keys: Collection[str] = ()) -> None:
        """Raises `UserError` if a key was not read and is not in `irrelevant_keys`."""
        unknown_keys = self._unread_keys.difference(irrelevant_keys)
        if unknown_keys:
            self.reject_key(
                min(unknown_keys),
                "does not implement that setting. If it does not change the model's vectors, "
                "remove it from a local copy of the model's directory.",
            )


def load_settings(directory: Path, file_name: str) -> StrictSettings:
    """Returns the JSON object in `directory / file_name`, which is empty if there is no file."""
    path = directory / file_name
    return StrictSettings(read_settings_json(path), str(path))


def load_tower_config(directory: Path, tower_name: TowerName) -> StrictSettings:
    """Returns the part of `config.json` that describes one tower, with transformers' defaults.

    The caller reads the keys that it implements, and then calls `reject_unread_config_keys`.

    Args:
        directory: The model's directory.
        tower_name: `text` or `vision`.

    Raises:
        UserError: If the model has a PEFT adapter, or an unknown key outside its towers' sections.
    """
    adapter_path = directory / "adapter_config.json"
    if adapter_path.is_file():
        raise UserError(
            f"{adapter_path}: vidsift does not apply PEFT adapters. Merge it into the weights "
            "with `merge_and_unload`, and save that model to another directory."
        )
    config = load_settings(directory, "config.json")
    model_type = config.get_value("model_type")
    defaults = get_tower_defaults(model_type, tower_name)
    if model_type not in CONTRASTIVE_MODEL_TYPES:  # The whole file describes the only tower.
        values = read_settings_json(directory / "config.json")
        return StrictSettings(values, config.location, defaults)

    section_key = f"{tower_name}_config"
    # In transformers, CLIP's older `*_config_dict` replaces `*_config`, defaults included.
    if model_type == "clip" and config.get_value(f"{section_key}_dict") is not None:
        section_key = f"{section_key}_dict"
    section = config.get_section(section_key, defaults)
    reject_unread_config_keys(config, _TOWER_SECTION_KEYS)
    return section


def read_projection_width(directory: Path) -> int:
    """Returns the embedding size of the CLIP model in `directory`.

    It is the top-level `projection_dim`. transformers ignores the one in each tower's section.
    """
    config = load_settings(directory, "config.json")
    return config.get_positive_int("projection_dim", DEFAULT_PROJECTION_WIDTH)


def read_transformer_config(config: StrictSettings) -> TransformerConfig:
    """Returns the transformer's dimensions and activation in `config`."""
    config.get_choice("hidden_act", ACTIVATIONS)
    fields = dataclasses.fields(TransformerConfig)
    return TransformerConfig(**{field.name: config.get_value(field.name) for field in fields})


def reject_unread_config_keys(
    config: StrictSettings, irrelevant_keys: Collection[str] = ()
) -> None:
    """Raises `UserError` for an unread key of `config.json` that could change a tower's output.

    Args:
        config: The whole of `config.json`, or one tower's section.
        irrelevant_keys: Additional keys to accept.
    """
    for key, value in _FIXED_CONFIG_VALUES.items():
        config.get_choice(key, [value])
    # `read_projection_width` and `fetch_weights` implement these two.
    implemented_keys = ("projection_dim", "transformers_weights")
    config.reject_unread_keys([*_IRRELEVANT_CONFIG_KEYS, *implemented_keys, *irrelevant_keys])
