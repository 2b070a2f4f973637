"""Reads an image tower's architecture and preprocessing from its model directory.

CLIP and SigLIP follow transformers' image processors, and VGG-16 follows timm's evaluation
transform. A setting that vidsift does not implement raises an error, instead of being ignored.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Resampling

from data_prep.encoders.image_preprocessing import ResizeTransform
from data_prep.encoders.image_towers import ClipImageTower, SiglipImageTower, Vgg16Tower
from data_prep.encoders.names import VGG16_ENCODER_NAME
from data_prep.encoders.settings.parsing import (
    StrictSettings,
    load_settings,
    load_tower_config,
    read_projection_width,
    read_transformer_config,
    reject_unread_config_keys,
)
from data_prep.encoders.settings.sentence_transformers import reject_sentence_modules

type ChannelValues = tuple[float, ...]

VGG16_IMAGE_SIZE = 224
# Each model type's default (mean, standard deviation) of red, green and blue, for pixels in [0, 1].
CHANNEL_STATISTICS: dict[str, tuple[ChannelValues, ChannelValues]] = {
    "clip": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    "siglip": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    VGG16_ENCODER_NAME: ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}

_DEFAULT_PROCESSOR_SIZE = 224  # transformers' default, whatever the tower's input size.
_DEFAULT_TIMM_CROP_FRACTION = 0.875
# The default comes first, as `StrictSettings.get_choice` requires.
_RESAMPLING_CHOICES = list(dict.fromkeys([Resampling.BICUBIC, *Resampling]))
_MODEL_TYPE_BY_PROCESSOR_CLASS = {
    f"{prefix}{suffix}": model_type
    for model_type, prefix in {"clip": "CLIP", "siglip": "Siglip"}.items()
    for suffix in ("ImageProcessor", "ImageProcessorFast", "ImageProcessorPil", "FeatureExtractor")
}
# Keys that do not change the features.
_IRRELEVANT_PROCESSOR_KEYS = (
    *("processor_class", "_processor_class", "_valid_processor_keys", "do_convert_rgb"),
    *("data_format", "input_data_format", "device", "disable_grouping", "return_tensors"),
)
_IRRELEVANT_TIMM_KEYS = (
    *("architecture", "num_classes", "num_features", "label_names", "label_descriptions"),
    *("tag", "custom_load", "fixed_input_size", "pool_size", "first_conv", "classifier"),
    *("test_input_size", "test_crop_pct", "license", "origin_url", "paper_name", "paper_ids"),
    "global_pool",  # fc7 has one spatial position, so pooling does not change it.
)


class ImageSettings(NamedTuple):
    """An image tower and its preprocessing: resize, center crop, and then normalization.

    Attributes:
        tower: The module, whose input is (pixels / `pixel_divisor` - `mean`) / `std`.
        resize: The resize step.
        crop_size: The side of the center crop, in pixels.
        mean: The mean of each of red, green and blue.
        std: The standard deviation of each channel.
        pixel_divisor: The divisor of the uint8 pixel values.
    """

    tower: Vgg16Tower | ClipImageTower | SiglipImageTower
    resize: ResizeTransform
    crop_size: int
    mean: ChannelValues
    std: ChannelValues
    pixel_divisor: float = 255


def read_image_settings(directory: Path, model_type: str) -> ImageSettings:
    """Returns the settings of an image model.

    Args:
        directory: The model's directory.
        model_type: `clip`, `siglip` or `vgg16`.

    Raises:
        UserError: If the model has a setting that vidsift does not implement.
    """
    if model_type == VGG16_ENCODER_NAME:
        return _read_timm_settings(load_settings(directory, "config.json"))
    tower, image_size = _read_vision_transformer(directory, model_type)

    processor = _load_processor_settings(directory, image_size)
    processor_type = _read_processor_type(processor, default=model_type)
    resize = _read_resize_transform(processor, image_size, is_clip=processor_type == "clip")
    default_mean, default_std = CHANNEL_STATISTICS[processor_type]
    mean = _read_channel_values(processor, "image_mean", default_mean)
    std = _read_channel_values(processor, "image_std", default_std)
    if not processor.get_value("do_normalize", True):
        mean = (0, 0, 0)
        std = (1, 1, 1)
    rescale_factor = _read_positive_number(processor, "rescale_factor", 1 / 255)
    pixel_divisor = round(1 / rescale_factor, 9) if processor.get_value("do_rescale", True) else 1
    processor.reject_unread_keys(_IRRELEVANT_PROCESSOR_KEYS)
    return ImageSettings(tower, resize, image_size, mean, std, pixel_divisor)


def _read_vision_transformer(
    directory: Path, model_type: str
) -> tuple[ClipImageTower | SiglipImageTower, int]:
    """Returns the tower in `config.json`, and the side of its input in pixels."""
    config = load_tower_config(directory, "vision")
    transformer_config = read_transformer_config(config)
    patch_size = config.get_positive_int("patch_size")
    image_size = config.get_positive_int("image_size")
    reject_unread_config_keys(config)
    reject_sentence_modules(directory)
    if model_type == "clip":
        projection_width = read_projection_width(directory)
        return ClipImageTower(transformer_config, patch_size, projection_width), image_size
    hidden_size = transformer_config.hidden_size
    return SiglipImageTower(transformer_config, patch_size, hidden_size), image_size


def _load_processor_settings(directory: Path, image_size: int) -> StrictSettings:
    """Returns the settings that transformers would load, or defaults that fit `image_size`."""
    combined_settings = load_settings(directory, "processor_config.json")
    has_image_section = combined_settings.get_value("image_processor") is not None
    combined_settings.reject_unread_keys(["processor_class"])
    if has_image_section:
        return combined_settings.get_section("image_processor")
    if (directory / "preprocessor_config.json").is_file():
        return load_settings(directory, "preprocessor_config.json")
    return StrictSettings({"size": image_size, "crop_size": image_size}, str(directory))


def _read_processor_type(processor: StrictSettings, default: str) -> str:
    """Returns the model type of the processor's class, which may differ from the tower's."""
    model_type = default
    for key in ("feature_extractor_type", "image_processor_type"):  # The newer key is last.
        if processor.get_value(key):
            class_name = processor.get_choice(key, _MODEL_TYPE_BY_PROCESSOR_CLASS)
            model_type = _MODEL_TYPE_BY_PROCESSOR_CLASS[class_name]
    return model_type


def _read_resize_transform(
    processor: StrictSettings, image_size: int, is_clip: bool
) -> ResizeTransform:
    """Returns the resize step, and rejects settings that do not give a square of `image_size`."""
    processor.get_choice("do_resize", [True])
    processor.get_choice("do_pad", [False])
    processor.get_choice("use_square_size", [False])
    default_size = _DEFAULT_PROCESSOR_SIZE if is_clip else [_DEFAULT_PROCESSOR_SIZE] * 2
    # Releases before transformers 5 also read a single number as a square for SigLIP.
    is_square = processor.get_value("default_to_square", not is_clip)
    target_size = _read_image_size(processor, "size", default_size, is_square)
    crop_size = _read_image_size(processor, "crop_size", _DEFAULT_PROCESSOR_SIZE, is_square=True)

    requirement = f"needs the tower's input of {image_size} x {image_size} pixels"
    if processor.get_value("do_center_crop", is_clip):
        if crop_size != (image_size, image_size):
            processor.reject_key("crop_size", requirement)
        if np.min(target_size) < image_size:
            processor.reject_key("size", f"does not pad a frame to the crop_size of {image_size}")
    elif target_size != (image_size, image_size):
        processor.reject_key("size", f"{requirement}, and do_center_crop is false")
    return ResizeTransform(target_size, processor.get_choice("resample", _RESAMPLING_CHOICES))


def _read_image_size(
    processor: StrictSettings, key: str, default: Any, is_square: bool
) -> tuple[int, int] | int:
    """Returns the (height, width) under `key`, or the length of the shorter side."""
    value = processor.get_value(key, default)
    if isinstance(value, dict):
        value = {name: length for name, length in value.items() if length is not None}
    match value:
        case int(length):
            return (length, length) if is_square else length
        case {"shortest_edge": int(length)} if len(value) == 1:
            return length
        case [int(height), int(width)] | {"height": int(height), "width": int(width)}:
            return height, width
    processor.reject_key(key, "implements only a shortest_edge, or a height and width")


def _read_channel_values(
    settings: StrictSettings, key: str, default: ChannelValues
) -> ChannelValues:
    """Returns the three numbers under `key`. A single number applies to all three channels."""
    match settings.get_value(key, default):
        case int(value) | float(value):
            return (value,) * 3
        case [int() | float(), int() | float(), int() | float()] as values:
            return tuple(values)
    settings.reject_key(key, "needs one number or three")


def _read_positive_number(settings: StrictSettings, key: str, default: float) -> float:
    """Returns the value of `key`, and rejects one that is not a positive number."""
    value = settings.get_value(key, default)
    if not isinstance(value, int | float) or value <= 0:
        settings.reject_key(key, "needs a positive number")
    return value


def _read_timm_settings(config: StrictSettings) -> ImageSettings:
    """Returns the settings of timm's evaluation transform for a VGG-16."""
    transform = config.get_section("pretrained_cfg")
    transform.get_choice("input_size", [[3, VGG16_IMAGE_SIZE, VGG16_IMAGE_SIZE]])
    transform.get_choice("crop_mode", ["center"])
    crop_fraction = _read_positive_number(transform, "crop_pct", _DEFAULT_TIMM_CROP_FRACTION)
    if crop_fraction > 1:
        transform.reject_key("crop_pct", "does not pad a frame")
    resample = Resampling[transform.get_choice("interpolation", ["bilinear", "bicubic"]).upper()]
    default_mean, default_std = CHANNEL_STATISTICS[VGG16_ENCODER_NAME]
    mean = _read_channel_values(transform, "mean", default_mean)
    std = _read_channel_values(transform, "std", default_std)
    config.reject_unread_keys(_IRRELEVANT_TIMM_KEYS)
    transform.reject_unread_keys(_IRRELEVANT_TIMM_KEYS)
    resize = ResizeTransform(math.floor(VGG16_IMAGE_SIZE / crop_fraction), resample)
    return ImageSettings(Vgg16Tower(), resize, VGG16_IMAGE_SIZE, mean, std)
