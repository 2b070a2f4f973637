"""Reads a text tower's architecture, tokenizer and weight files from its model directory."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import transformers

from core_jax.errors import UserError
from data_prep.encoders.hub import (
    fetch_legacy_model,
    fetch_settings,
    fetch_weights,
    has_different_legacy_weights,
)
from data_prep.encoders.names import CONTRASTIVE_MODEL_TYPES
from data_prep.encoders.settings.legacy import read_legacy_text_tower
from data_prep.encoders.settings.parsing import (
    StrictSettings,
    load_settings,
    load_tower_config,
    read_projection_width,
    read_transformer_config,
    reject_unread_config_keys,
)
from data_prep.encoders.settings.sentence_transformers import (
    SentenceTransformerSettings,
    read_sentence_settings,
)
from data_prep.encoders.text_towers import (
    BertTower,
    ClipTextTower,
    DenseHeadLayer,
    NormalizeHeadLayer,
    SiglipTextTower,
    TextTower,
)

_TEXT_MODEL_TYPES = ("bert", "roberta", "xlm-roberta", *CONTRASTIVE_MODEL_TYPES)
# Older CLIP configs have this incorrect `eos_token_id`. transformers still pools their end token.
_OLD_CLIP_EOS_ID = 2


class TextModelSpec(NamedTuple):
    """Everything that a `TextEncoder` takes from a model's directory.

    Attributes:
        tower: The module.
        tokenizer: The model's tokenizer.
        max_token_count: The number of tokens to which a text is truncated, special ones included.
        weight_paths: The weight files of the transformer.
        dense_weight_paths: The weight files of each Dense layer of the head, by its subdirectory.
        prompt: The prefix of every text.
        use_lowercase: Whether texts are lowercased.
        truncation_side: The end from which tokens are removed, `left` or `right`.
    """

    tower: TextTower
    tokenizer: transformers.PreTrainedTokenizerBase
    max_token_count: int
    weight_paths: list[Path]
    dense_weight_paths: Mapping[str, list[Path]]
    prompt: str = ""
    use_lowercase: bool = False
    truncation_side: str = "right"


def load_text_model(name: str) -> TextModelSpec:
    """Returns the text model `name`, which is a name on the Hub or a directory.

    Raises:
        UserError: If a setting is not implemented. This is checked before weights are downloaded.
    """
    directory = fetch_settings(name)
    tower, config, sentence_settings = _read_tower(name, directory)
    tokenizer = _load_tokenizer(directory)
    _check_tokenizer(directory, tokenizer, tower, config)
    usable_position_count = tower.position_count - getattr(tower, "first_position", 0)
    max_token_count = sentence_settings.max_token_count or int(tokenizer.model_max_length)
    dense_weight_paths = {
        layer.subdirectory: fetch_weights(name, layer.subdirectory)
        for layer in _list_dense_layers(sentence_settings)
    }
    return TextModelSpec(
        tower=tower,
        tokenizer=tokenizer,
        max_token_count=min(max_token_count, usable_position_count),
        weight_paths=fetch_weights(name),
        dense_weight_paths=dense_weight_paths,
        prompt=sentence_settings.prompt,
        use_lowercase=sentence_settings.use_lowercase,
        truncation_side=tokenizer.truncation_side,
    )


def list_text_model_files(name: str) -> list[Path]:
    """Returns the weight and settings files of the model `name`, without loading its tokenizer."""
    directory = fetch_settings(name)
    _read_tower(name, directory)  # Rejects a setting before the weights are downloaded.
    settings_paths = sorted([*directory.glob("*.json"), *directory.glob("[0-9]*_*/*")])
    return [*fetch_weights(name), *filter(Path.is_file, settings_paths)]


def load_legacy_text_model(name: str) -> TextModelSpec:
    """Returns the text model `name` as it was read for datasets of formats 1 to 3."""
    directory, weight_paths = fetch_legacy_model(name)
    tower, max_token_count = read_legacy_text_tower(directory)
    tokenizer = _load_tokenizer(directory)
    return TextModelSpec(tower, tokenizer, max_token_count, weight_paths, dense_weight_paths={})


def differs_from_legacy_model(name: str, model: TextModelSpec) -> bool:
    """Returns whether `model` can compute other vectors than `name` did in formats 1 to 3."""
    directory = fetch_settings(name)
    tower = model.tower
    if isinstance(tower, BertTower) and tower.head == (NormalizeHeadLayer(),):
        tower = tower.clone(head=())  # `TextEncoder` normalizes every vector anyway.
    return (
        (tower, model.max_token_count) != read_legacy_text_tower(directory)
        or bool(model.prompt)
        or model.use_lowercase
        or model.truncation_side != "right"
        or has_different_legacy_weights(directory, model.weight_paths)
    )


def _load_tokenizer(directory: Path) -> transformers.PreTrainedTokenizerBase:
    """Returns transformers' own tokenizer, which implements the rest of `tokenizer_config.json`."""
    config = load_settings(directory, "tokenizer_config.json")
    # The named class is preferred, as `AutoTokenizer` takes a second to import PyTorch if it can.
    class_name = config.get_value("tokenizer_class", "AutoTokenizer")
    tokenizer_class = getattr(transformers, class_name, None)
    # The file may be downloaded, so it must not select another loader, such as `AutoModel`.
    if tokenizer_class is None or "Tokenizer" not in class_name:
        config.reject_key("tokenizer_class", "finds no such class in transformers")
    tokenizer = tokenizer_class.from_pretrained(directory, trust_remote_code=False)
    # Without vocabulary files, transformers returns a tokenizer that has only special tokens.
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise UserError(f"{directory} has no tokenizer files")
    return tokenizer


def _read_tower(
    name: str, directory: Path
) -> tuple[TextTower, StrictSettings, SentenceTransformerSettings]:
    """Returns the tower of the model `name`, its config and its sentence-transformers settings."""
    model_type = load_settings(directory, "config.json").get_value("model_type")
    if model_type not in _TEXT_MODEL_TYPES:
        raise UserError(
            f"{name} is a {model_type} model, but a text encoder must be BERT, RoBERTa, CLIP or "
            "SigLIP"
        )
    sentence_settings = read_sentence_settings(directory, model_type in CONTRASTIVE_MODEL_TYPES)
    config = load_tower_config(directory, "text")
    tower = _build_tower(directory, model_type, config, sentence_settings)
    reject_unread_config_keys(config)
    return tower, config, sentence_settings


def _build_tower(
    directory: Path,
    model_type: str,
    config: StrictSettings,
    sentence_settings: SentenceTransformerSettings,
) -> TextTower:
    """Returns the module that `config` and `sentence_settings` describe."""
    transformer_config = read_transformer_config(config)
    hidden_size = transformer_config.hidden_size
    vocabulary_size = config.get_positive_int("vocab_size")
    position_count = config.get_positive_int("max_position_embeddings")
    common_arguments = (transformer_config, vocabulary_size, position_count)
    if model_type == "clip":
        return ClipTextTower(*common_arguments, read_projection_width(directory))
    if model_type == "siglip":
        output_width = config.get_positive_int("projection_size", hidden_size)
        return SiglipTextTower(*common_arguments, output_width)

    dense_layers = _list_dense_layers(sentence_settings)
    pooled_width = hidden_size * len(sentence_settings.pooling)
    output_width = dense_layers[-1].output_width if dense_layers else pooled_width
    return BertTower(
        *common_arguments,
        output_width=min(output_width, sentence_settings.max_width or output_width),
        token_type_count=config.get_positive_int("type_vocab_size"),
        first_position=0 if model_type == "bert" else config.get_value("pad_token_id") + 1,
        pooling=sentence_settings.pooling,
        head=sentence_settings.head,
    )


def _list_dense_layers(settings: SentenceTransformerSettings) -> list[DenseHeadLayer]:
    """Returns the Dense layers of the head in `settings`."""
    return [layer for layer in settings.head if isinstance(layer, DenseHeadLayer)]


def _check_tokenizer(
    directory: Path,
    tokenizer: transformers.PreTrainedTokenizerBase,
    tower: TextTower,
    config: StrictSettings,
) -> None:
    """Rejects a `tokenizer` with which transformers would compute other vectors than `tower`."""
    # `auto_map` refers to Python code in the directory, which vidsift does not run.
    load_settings(directory, "tokenizer_config.json").get_choice("auto_map", [None])
    if isinstance(tower, SiglipTextTower) and tokenizer.padding_side != "right":
        raise UserError(
            f"{directory / 'tokenizer_config.json'}: padding_side is {tokenizer.padding_side}, but "
            "vidsift pads SigLIP's texts only on the right"
        )
    if isinstance(tower, ClipTextTower):
        config.get_choice("eos_token_id", [tokenizer.eos_token_id, _OLD_CLIP_EOS_ID])
