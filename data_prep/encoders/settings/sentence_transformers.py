"""Reads the settings that sentence-transformers adds to a model's directory.

sentence-transformers describes a model as a list of modules in `modules.json`. vidsift implements a
Transformer module, followed by one Pooling module and any number of Dense and Normalize modules.
"""

from pathlib import Path
from typing import NamedTuple

from core_jax.errors import UserError
from core_jax.io.files import read_json
from data_prep.encoders.settings.parsing import StrictSettings, load_settings
from data_prep.encoders.text_towers import (
    HEAD_ACTIVATIONS,
    DenseHeadLayer,
    HeadLayer,
    NormalizeHeadLayer,
)

# The keys of a Pooling module before version 6, in the order in which it concatenates the modes.
_POOLING_MODE_BY_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TEXT_MODALITY_CONFIG = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
_MODEL_CONFIG_FILE_NAME = "config_sentence_transformers.json"


class SentenceTransformerSettings(NamedTuple):
    """The steps that sentence-transformers applies before and after the transformer.

    Attributes:
        prompt: The prefix of every text.
        use_lowercase: Whether texts are lowercased.
        max_token_count: The number of tokens to truncate to, or None for the tokenizer's limit.
        pooling: The pooling modes, whose vectors are concatenated.
        head: The layers that follow the pooling.
        max_width: The number of leading dimensions that a Matryoshka model retains, or None.
    """

    prompt: str = ""
    use_lowercase: bool = False
    max_token_count: int | None = None
    pooling: tuple[str, ...] = ("mean",)
    head: tuple[HeadLayer, ...] = ()
    max_width: int | None = None


class _ModuleEntry(NamedTuple):
    """An entry of `modules.json`."""

    type_name: str  # Such as "Pooling". A class outside sentence-transformers has its full name.
    path: str


def read_sentence_settings(directory: Path, is_contrastive: bool) -> SentenceTransformerSettings:
    """Returns a model's settings, which are the defaults for a plain transformers model.

    Args:
        directory: The model's directory.
        is_contrastive: Whether it is a CLIP or SigLIP model, which has its own pooling and head.

    Raises:
        UserError: If the model has a module or a setting that vidsift does not implement.
    """
    config = load_settings(directory, _MODEL_CONFIG_FILE_NAME)
    config.get_choice("model_type", ["SentenceTransformer"])
    prompt_name = config.get_value("default_prompt_name")
    prompt = config.get_section("prompts").get_value(prompt_name, "") if prompt_name else ""
    max_width = _read_optional_limit(config, "truncate_dim")
    config.reject_unread_keys(["__version__", "prompts", "similarity_fn_name"])
    use_lowercase, max_token_count = _read_transformer_module(directory, is_contrastive)
    settings = SentenceTransformerSettings(
        prompt, use_lowercase, max_token_count, max_width=max_width
    )
    if is_contrastive:
        reject_sentence_modules(directory)
        return settings

    modules = _list_modules(directory)
    if not modules:
        return settings
    pooling_module, *head_modules = modules
    if pooling_module.type_name != "Pooling":
        raise _create_module_error(directory, pooling_module)
    pooling_config = load_settings(directory / pooling_module.path, "config.json")
    return settings._replace(
        pooling=_read_pooling_modes(pooling_config, prompt),
        head=_read_head(directory, head_modules),
    )


def reject_sentence_modules(directory: Path) -> None:
    """Raises `UserError` if `directory` adds a module or truncation to a CLIP or SigLIP model."""
    load_settings(directory, _MODEL_CONFIG_FILE_NAME).get_choice("truncate_dim", [None])
    for module in _list_modules(directory):
        if module.type_name != "Normalize":
            raise _create_module_error(directory, module)


def _list_modules(directory: Path) -> list[_ModuleEntry]:
    """Returns the modules after the transformer, whose files must be in `directory` itself."""
    path = directory / "modules.json"
    if not path.is_file():
        # A partial copy of a model still has the modules' directories, such as `1_Pooling`.
        config_paths = directory.glob("[0-9]_*/config.json")
        names = sorted(config_path.parent.name for config_path in config_paths)
        return [_ModuleEntry(name.partition("_")[2], name) for name in names]

    raw_entries = read_json(path)
    if not raw_entries or not isinstance(raw_entries, list):
        raise UserError(f"{path} must be a list of modules")
    modules = []
    for raw_entry in raw_entries:
        entry = StrictSettings(raw_entry, str(path))
        type_name = str(entry.get_value("type"))
        if type_name.startswith("sentence_transformers."):
            type_name = type_name.rpartition(".")[2]
        modules.append(_ModuleEntry(type_name, entry.get_value("path", "")))
        entry.reject_unread_keys(["idx", "name", "kwargs"])
    if modules[0] not in (("Transformer", ""), ("CLIPModel", "")):
        raise _create_module_error(directory, modules[0])
    return modules[1:]


def _create_module_error(directory: Path, module: _ModuleEntry) -> UserError:
    """Returns the error for a `module` that is not implemented, or not at its position."""
    return UserError(
        f"{directory / 'modules.json'}: vidsift does not implement the module {module.type_name} "
        f"at path {module.path!r}. It implements a Transformer in the directory itself and, for a "
        "BERT or RoBERTa, a Pooling module followed by Dense and Normalize modules."
    )


def _read_optional_limit(config: StrictSettings, key: str) -> int | None:
    """Returns the positive integer under `key`, or None if it is absent or 0."""
    return config.get_positive_int(key) if config.get_value(key) else None


def _read_transformer_module(directory: Path, is_contrastive: bool) -> tuple[bool, int | None]:
    """Returns whether texts are lowercased, and the maximum token count if one is set."""
    # Early versions named the file after the architecture, as in `sentence_roberta_config.json`.
    file_names = sorted(path.name for path in directory.glob("sentence_*_config.json"))
    config = load_settings(directory, file_names[0] if file_names else "sentence_bert_config.json")
    config.get_choice("transformer_task", ["feature-extraction"])
    if not is_contrastive:
        config.get_choice("modality_config", [_TEXT_MODALITY_CONFIG])
        config.get_choice("module_output_name", ["token_embeddings"])
    use_lowercase = bool(config.get_value("do_lower_case"))
    max_token_count = _read_optional_limit(config, "max_seq_length")
    # The two lengths apply to `encode_query` and `encode_document`, and not to `encode`.
    irrelevant_keys = ("query_length", "document_length", "unpad_inputs")
    config.reject_unread_keys(["modality_config", "module_output_name", *irrelevant_keys])
    return use_lowercase, max_token_count


def _read_pooling_modes(config: StrictSettings, prompt: str) -> tuple[str, ...]:
    """Returns the modes of a Pooling module, which must include the tokens of `prompt`."""
    implemented_modes = _POOLING_MODE_BY_FLAG.values()
    flagged_modes = [mode for flag, mode in _POOLING_MODE_BY_FLAG.items() if config.get_value(flag)]
    value = config.get_value("pooling_mode", flagged_modes or "mean")
    modes = tuple(value) if isinstance(value, list) else (value,)
    if not modes or any(mode not in implemented_modes for mode in modes):
        config.reject_key("pooling_mode", f"implements only {', '.join(implemented_modes)}")
    if prompt:
        config.get_choice("include_prompt", [True])
    config.reject_unread_keys(["embedding_dimension", "word_embedding_dimension", "include_prompt"])
    return modes


def _read_head(directory: Path, modules: list[_ModuleEntry]) -> tuple[HeadLayer, ...]:
    """Returns the layers of the `modules` that follow the pooling, without those of no effect."""
    layers = [
        _read_head_layer(directory, module) for module in modules if module.type_name != "Dropout"
    ]
    # `TextEncoder` normalizes every vector, so a final Normalize module is redundant.
    while layers and isinstance(layers[-1], NormalizeHeadLayer):
        layers.pop()
    return tuple(layers)


def _read_head_layer(directory: Path, module: _ModuleEntry) -> HeadLayer:
    """Returns the layer of a Dense or Normalize `module`."""
    config = load_settings(directory / module.path, "config.json")
    layer: HeadLayer
    if module.type_name == "Normalize":
        layer = NormalizeHeadLayer()
    elif module.type_name == "Dense":
        config.get_choice("use_residual", [False])
        activation = config.get_choice("activation_function", HEAD_ACTIVATIONS)
        output_width = config.get_positive_int("out_features")
        layer = DenseHeadLayer(
            module.path, output_width, config.get_value("bias", True), activation
        )
    else:
        raise _create_module_error(directory, module)
    for key in ("module_input_name", "module_output_name"):
        config.get_choice(key, ["sentence_embedding"])
    config.reject_unread_keys(["in_features"])
    return layer
