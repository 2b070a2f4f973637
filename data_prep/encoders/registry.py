"""Looks up and loads encoders by name. JAX is imported only when an encoder is loaded."""

from pathlib import Path
from typing import TYPE_CHECKING

from core_jax.schema import FORMAT_VERSION, LEARNED_WORDS_ENCODER
from data_prep.encoders.names import (
    BUILTIN_VIDEO_ENCODER_NAMES,
    CONTRASTIVE_MODEL_TYPES,
    DEFAULT_TEXT_ENCODER,
    LAST_LEGACY_FORMAT_VERSION,
    PIXEL_ENCODER_NAME,
    VGG16_ENCODER_NAME,
)

if TYPE_CHECKING:
    from data_prep.encoders.text import TextEncoder


def load_text_encoder(
    name: str, keep_case: bool = False, format_version: int = FORMAT_VERSION
) -> TextEncoder:
    """Returns the text encoder of a BERT, RoBERTa, CLIP or SigLIP model.

    Args:
        name: The model's name on the Hub, or its directory.
        keep_case: Whether to skip the lowercasing for SigLIP 2, as datasets of format 1 did.
        format_version: The format of the dataset whose vectors the encoder must reproduce.

    Raises:
        UserError: If the model cannot be fetched, or has a setting that is not implemented.
    """
    from data_prep.encoders.text import TextEncoder

    return TextEncoder(name, keep_case, format_version)


def list_text_encoder_files(name: str, format_version: int) -> list[Path]:
    """Returns the files that determine the text vectors of `name` in `format_version`."""
    from data_prep.encoders.hub import fetch_legacy_model
    from data_prep.encoders.settings.text import list_text_model_files

    if format_version <= LAST_LEGACY_FORMAT_VERSION:
        _, weight_paths = fetch_legacy_model(name)
        return weight_paths
    return list_text_model_files(name)


def has_text_tower(video_encoder: str) -> bool:
    """Returns whether `video_encoder` also embeds texts in the space of its frames."""
    from data_prep.encoders.hub import fetch_model_type

    if video_encoder in BUILTIN_VIDEO_ENCODER_NAMES or len(split_encoder_names(video_encoder)) > 1:
        return False
    return fetch_model_type(video_encoder) in CONTRASTIVE_MODEL_TYPES


def is_video_encoder(name: str) -> bool:
    """Returns whether vidsift can run the encoder `name`. A user's features can have any name."""
    from data_prep.encoders.hub import fetch_model_type

    return all(
        encoder_name in BUILTIN_VIDEO_ENCODER_NAMES
        or fetch_model_type(encoder_name) in (*CONTRASTIVE_MODEL_TYPES, VGG16_ENCODER_NAME)
        for encoder_name in split_encoder_names(name)
    )


def select_default_text_encoder(*video_encoders: str | None) -> str:
    """Returns the text encoder for a dataset whose streams have `video_encoders`.

    It is learned words if every stream is `pixels`, and otherwise the first encoder that has a text
    tower, or `DEFAULT_TEXT_ENCODER` if none has. None stands for features with no encoder name.
    """
    if set(video_encoders) == {PIXEL_ENCODER_NAME}:
        return LEARNED_WORDS_ENCODER
    for name in video_encoders:
        if name and has_text_tower(name):
            return name
    return DEFAULT_TEXT_ENCODER


def split_encoder_names(video_encoder: str) -> list[str]:
    """Returns the names that `video_encoder` joins with `+`. A directory's path is never split."""
    if Path(video_encoder).is_dir():
        return [video_encoder]
    return video_encoder.split("+")
