"""Fetches a model's settings and weights from a local directory or the Hugging Face Hub.

Every `name` here is the path of a model's directory or the model's name on the Hub. Only the files
that are needed are downloaded, and pickled weights never are.
"""

import contextlib
import glob
import re
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import constants, get_cached_repo_tree, snapshot_download
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    IncompleteSnapshotError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import httpx

from core_jax.errors import UserError
from core_jax.io.files import read_json
from data_prep.encoders.names import CONTRASTIVE_MODEL_TYPES

type TowerName = Literal["text", "vision"]

DEFAULT_PROJECTION_WIDTH = 512  # The default of CLIP's `projection_dim` in transformers.

# In transformers' order of preference. Some repositories, such as those of OpenAI's smaller CLIP
# models, have only the Flax file besides their pickle.
_WEIGHT_FILE_NAMES = ("model.safetensors", "model.safetensors.index.json", "flax_model.msgpack")
_LEGACY_WEIGHT_PATTERNS = ("model*.safetensors", "flax_model.msgpack")
_LEGACY_SETTINGS_PATTERNS = ["*config.json", "*token*.json", "vocab.*", "merges.txt", "*.model"]
_SETTINGS_PATTERNS = [
    *_LEGACY_SETTINGS_PATTERNS,
    "modules.json",
    "config_sentence_transformers.json",
]
_MAX_TIMEOUT_SECONDS = 86_400

# A `config.json` omits the values that equal transformers' defaults. The defaults are copied here,
# because reading them from transformers' config classes would import PyTorch.
_COMMON_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "layer_norm_eps": 1e-12,
    "image_size": 224,
}
_CLIP_DEFAULTS = {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
_SIGLIP_DEFAULTS = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_BERT_DEFAULTS = {"hidden_act": "gelu", "max_position_embeddings": 512, "type_vocab_size": 2}
_TOWER_DEFAULTS: dict[tuple[str, str], dict[str, Any]] = {
    ("bert", "text"): {**_BERT_DEFAULTS, "vocab_size": 30522},
    ("roberta", "text"): {**_BERT_DEFAULTS, "vocab_size": 50265, "pad_token_id": 1},
    ("xlm-roberta", "text"): {**_BERT_DEFAULTS, "vocab_size": 30522, "pad_token_id": 1},
    ("clip", "vision"): {**_CLIP_DEFAULTS, "patch_size": 32},
    ("clip", "text"): {
        **_CLIP_DEFAULTS,
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_attention_heads": 8,
        "vocab_size": 49408,
        "eos_token_id": 49407,
        "max_position_embeddings": 77,
    },
    ("siglip", "vision"): {**_SIGLIP_DEFAULTS, "patch_size": 16},
    ("siglip", "text"): {**_SIGLIP_DEFAULTS, "vocab_size": 32000, "max_position_embeddings": 64},
}


def fetch_model_directory(name: str) -> Path:
    """Returns the directory with the settings and the main weights of the model `name`."""
    fetch_weights(name)
    return fetch_settings(name)


def fetch_settings(name: str) -> Path:
    """Returns the directory with the config and tokenizer files of the model `name`."""
    return _fetch_snapshot(name, _SETTINGS_PATTERNS)


def fetch_weights(name: str, subdirectory: str = "") -> list[Path]:
    """Returns the weight files that transformers would load: one file, or the shards of one.

    Args:
        name: A model's directory, or its name on the Hub.
        subdirectory: The directory of a sentence-transformers module, such as `2_Dense`.

    Raises:
        UserError: If the model has no safetensors or Flax weights, or if a shard is missing.
    """

    def fetch_files(*file_names: str) -> list[Path]:
        paths = [Path(subdirectory, file_name) for file_name in file_names]
        directory = _fetch_snapshot(name, [glob.escape(path.as_posix()) for path in paths])
        return [directory / path for path in paths]

    [config_path] = fetch_files("config.json")
    explicit_name = read_settings_json(config_path).get("transformers_weights")
    file_names = [explicit_name] if explicit_name else _WEIGHT_FILE_NAMES
    for file_name in file_names:
        [path] = fetch_files(file_name)
        if not path.is_file():
            continue
        if not file_name.endswith(".index.json"):
            return [path]
        shard_names = set(read_settings_json(path).get("weight_map", {}).values())
        shard_paths = fetch_files(*sorted(shard_names))
        for shard_path in shard_paths:
            if not shard_path.is_file():
                raise UserError(f"{path}: weight_map lists {shard_path.name}, which does not exist")
        if shard_paths:
            return shard_paths
    raise _create_weights_error(name, Path(subdirectory, file_names[0]))


def fetch_legacy_model(name: str) -> tuple[Path, list[Path]]:
    """Returns the directory of the model `name`, and the weight files that formats 1 to 3 used."""
    for pattern in _LEGACY_WEIGHT_PATTERNS:
        directory = _fetch_snapshot(name, [*_LEGACY_SETTINGS_PATTERNS, pattern])
        weight_paths = sorted(directory.glob(pattern))
        if weight_paths:
            return directory, weight_paths
    raise _create_weights_error(name, Path(_WEIGHT_FILE_NAMES[0]))


def has_different_legacy_weights(directory: Path, weight_paths: list[Path]) -> bool:
    """Returns whether formats 1 to 3 would load other files of `directory` than `weight_paths`."""
    matches = (sorted(directory.glob(pattern)) for pattern in _LEGACY_WEIGHT_PATTERNS)
    legacy_paths: list[Path] = next(filter(None, matches), [])
    return legacy_paths != weight_paths


def fetch_model_type(name: str) -> str | None:
    """Returns the architecture in the config of the model `name`, without fetching its weights.

    It returns None if `name` is not a model, such as `i3d` for a user's precomputed features.
    """
    if "/" not in name and not Path(name).is_dir():
        return None
    config = read_settings_json(_fetch_snapshot(name, ["config.json"]) / "config.json")
    return config.get("model_type", config.get("architecture"))  # The second is timm's key.


def download_snapshot(
    repository: str, patterns: list[str], revision: str | None, *, error_prefix: str
) -> Path:
    """Returns the Hub cache's directory for a revision, after downloading the files that it lacks.

    If the Hub cannot be reached, the revision is looked up in the cache.

    Args:
        repository: The model's name on the Hub.
        patterns: Glob patterns of the files to download.
        revision: A branch, a tag or a commit, or None for the default branch.
        error_prefix: The start of an error message, which "from the Hugging Face Hub" continues.

    Raises:
        UserError: If the download fails.
    """
    if revision and re.fullmatch("[0-9a-f]{40}", revision):
        # A commit cannot change, so a complete copy needs no request and no progress bar.
        with contextlib.suppress(OSError, ValueError, CachedRepoTreeNotFoundError):
            return _get_cached_snapshot(repository, patterns, revision)

    # Sites with a mirror set a timeout of years, which overflows the poll of a socket.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    message = f"{error_prefix} from the Hugging Face Hub"
    try:
        return Path(snapshot_download(repository, allow_patterns=patterns, revision=revision))
    except httpx.ProxyError as error:
        raise UserError(
            f"{message}: the proxy refused the connection ({error}). Check HTTPS_PROXY and "
            "NO_PROXY, or pass the directory of a downloaded model."
        ) from error
    except RevisionNotFoundError as error:
        raise UserError(f"{message}: it has no revision {revision!r}") from error
    except RepositoryNotFoundError as error:
        raise UserError(
            f"{message}: no such repository is accessible. For a private or gated one, run "
            "`hf auth login`."
        ) from error
    # A SOCKS proxy raises ImportError if the optional dependency of httpx is not installed.
    except (OSError, ValueError, ImportError, httpx.HTTPError, httpx.InvalidURL) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{message}: {cause}") from error


def read_settings_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a model's file at `path`, or an empty dict if there is no file."""
    settings = read_json(path) if path.is_file() else {}
    if not isinstance(settings, dict):
        raise UserError(f"{path} must be a JSON object")
    return settings


def get_tower_defaults(model_type: str, tower_name: TowerName) -> dict[str, Any]:
    """Returns transformers' default settings for the tower `tower_name` of `model_type`."""
    return _COMMON_DEFAULTS | _TOWER_DEFAULTS[model_type, tower_name]


def read_tower_config(directory: Path, tower_name: TowerName) -> dict[str, Any]:
    """Returns the settings of the tower `tower_name` in `directory`, with defaults and unchecked.

    This is how formats 1 to 3 read them. `settings.load_tower_config` is the strict reader.
    """
    config = read_json(directory / "config.json")
    model_type = config.get("model_type")
    if model_type not in CONTRASTIVE_MODEL_TYPES:
        return _COMMON_DEFAULTS | config
    tower_config = config.get(f"{tower_name}_config") or {}
    model_config = {
        "model_type": model_type,
        "projection_dim": config.get("projection_dim", DEFAULT_PROJECTION_WIDTH),
    }
    return get_tower_defaults(model_type, tower_name) | tower_config | model_config


def _create_weights_error(name: str, expected_path: Path) -> UserError:
    """Returns the error for the model `name` without weights at `expected_path`."""
    return UserError(f"{name} has no {expected_path}, and pickled weights are never loaded")


def _get_cached_snapshot(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """Returns the cached directory of `revision`, or raises if a file that matches is missing."""
    # Without a cached listing of the repository, a partial snapshot would appear complete.
    get_cached_repo_tree(name, revision=revision)
    options: dict[str, Any] = {"allow_patterns": patterns, "revision": revision}
    return Path(snapshot_download(name, **options, local_files_only=True))


def _fetch_snapshot(name: str, patterns: list[str]) -> Path:
    """Returns a directory that has all files of the model `name` which match `patterns`."""
    if Path(name).is_dir():
        return Path(name)

    # The cache is tried first. It is fast, works offline, and pins the revision first used.
    revision = None
    try:
        return _get_cached_snapshot(name, patterns)
    except IncompleteSnapshotError as error:
        # Download the missing files from the same commit as the cached ones.
        revision = Path(error.snapshot_path).name
    except OSError, ValueError, CachedRepoTreeNotFoundError:
        pass

    error_prefix = f"encoder {name!r} is not a directory, and could not be downloaded"
    return download_snapshot(name, patterns, revision, error_prefix=error_prefix)
