"""Reads a model's settings as they were read for datasets of formats 1 to 3.

Those formats used only some of the settings, and ignored the rest. A run on such a dataset must get
vectors like those that it was trained on. For most models, the result equals that of
`image` and `text`, which read all of the settings.
"""

from pathlib import Path

from PIL.Image import Resampling

from data_prep.encoders.hub import read_settings_json, read_tower_config
from data_prep.encoders.image_preprocessing import ResizeTransform
from data_prep.encoders.image_towers import ClipImageTower, SiglipImageTower, Vgg16Tower
from data_prep.encoders.names import VGG16_ENCODER_NAME
from data_prep.encoders.settings.image import CHANNEL_STATISTICS, VGG16_IMAGE_SIZE, ImageSettings
from data_prep.encoders.text_towers import BertTower, ClipTextTower, SiglipTextTower, TextTower
from data_prep.encoders.transformer import TransformerConfig


def read_legacy_image_settings(directory: Path, model_type: str) -> ImageSettings:
    """Returns the settings from `config.json` and the processor's mean, std and resampling filter.

    Args:
        directory: The model's directory.
        model_type: `clip`, `siglip` or `vgg16`.
    """
    processor = read_settings_json(directory / "preprocessor_config.json")
    default_mean, default_std = CHANNEL_STATISTICS[model_type]
    mean = _convert_list_to_tuple(processor.get("image_mean", default_mean))
    std = _convert_list_to_tuple(processor.get("image_std", default_std))
    if model_type == VGG16_ENCODER_NAME:
        resize = ResizeTransform(256, Resampling.BILINEAR)
        return ImageSettings(Vgg16Tower(), resize, VGG16_IMAGE_SIZE, mean, std)

    config = read_tower_config(directory, "vision")
    transformer_config = TransformerConfig.from_config(config)
    image_size = config["image_size"]
    patch_size = config["patch_size"]
    resample = processor.get("resample", Resampling.BICUBIC)
    tower: ClipImageTower | SiglipImageTower
    if model_type == "clip":
        tower = ClipImageTower(transformer_config, patch_size, config["projection_dim"])
        resize = ResizeTransform(image_size, resample)
    else:
        tower = SiglipImageTower(transformer_config, patch_size, transformer_config.hidden_size)
        resize = ResizeTransform((image_size, image_size), resample)
    return ImageSettings(tower, resize, image_size, mean, std)


def read_legacy_text_tower(directory: Path) -> tuple[TextTower, int]:
    """Returns the text tower in `directory`, and its maximum number of tokens.

    A BERT or RoBERTa tower has mean or first-token pooling, and no head.
    """
    config = read_tower_config(directory, "text")
    model_type = config["model_type"]
    transformer_config = TransformerConfig.from_config(config)
    position_count = config["max_position_embeddings"]
    common_arguments = (transformer_config, config["vocab_size"], position_count)
    if model_type == "clip":
        return ClipTextTower(*common_arguments, config["projection_dim"]), position_count
    if model_type == "siglip":
        output_width = config.get("projection_size") or transformer_config.hidden_size
        return SiglipTextTower(*common_arguments, output_width), position_count

    first_position = 0 if model_type == "bert" else config["pad_token_id"] + 1
    pooling = read_settings_json(directory / "1_Pooling" / "config.json")
    uses_cls_token = pooling.get("pooling_mode_cls_token", pooling.get("pooling_mode") == "cls")
    tower = BertTower(
        *common_arguments,
        output_width=transformer_config.hidden_size,
        token_type_count=config["type_vocab_size"],
        first_position=first_position,
        pooling=("cls" if uses_cls_token else "mean",),
    )
    sentence_config = read_settings_json(directory / "sentence_bert_config.json")
    max_token_count = sentence_config.get("max_seq_length") or position_count
    return tower, min(max_token_count, position_count - first_position)


def _convert_list_to_tuple[T](value: list[float] | T) -> tuple[float, ...] | T:
    """Returns a list as a tuple, so that it compares equal to the defaults."""
    return tuple(value) if isinstance(value, list) else value
