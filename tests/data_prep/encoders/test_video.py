"""Tests of each video encoder, from a file to its features, against a PyTorch reference."""

import numpy as np
import pytest
import torch
import transformers
from flax.serialization import msgpack_serialize
from flax.traverse_util import unflatten_dict
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from core_jax.errors import UserError
from core_jax.kernels.normalization import normalize_l2
from data_prep.encoders.hub import fetch_model_directory
from data_prep.encoders.image_preprocessing import ResizeTransform
from data_prep.encoders.names import DEFAULT_VIDEO_ENCODER
from data_prep.encoders.video import VGG16_REPO_ID, FrameEncoder
from data_prep.extraction import Extractor
from data_prep.video.decoding import VideoReader, read_video_frames
from tests.helpers.tiny_media import (
    require_pretrained_model,
    save_contrastive_model,
    save_json,
    write_scrolling_video,
)

FEATURE_TIMES = [0.25, 0.75]  # The rows of a video of one second, at the default rate.
VGG_STAGES = [(0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)]
C3D_STAGES = [
    ["conv1"],
    ["conv2"],
    ["conv3a", "conv3b"],
    ["conv4a", "conv4b"],
    ["conv5a", "conv5b"],
]
PROCESSOR_CLASS_NAMES = {"clip": "CLIPImageProcessorPil", "siglip": "SiglipImageProcessorPil"}


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    return write_scrolling_video(tmp_path_factory.mktemp("video") / "a.mp4")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("data_prep.encoders.video.CPU_FRAME_BATCH_SIZE", 2)


@pytest.fixture
def extract_features(video_path, tmp_path):
    """A function that returns the features of the test video for an encoder's name."""

    def run_extractor(name, precision="float32", **options):
        extractor = Extractor(str(name), cache=tmp_path, precision=precision, **options)
        return extractor(video_path).features

    return run_extractor


@torch.no_grad()
def compute_contrastive_reference(name, model_type, video_path):
    """Returns transformers' unit vectors for a CLIP or SigLIP model."""
    processor = getattr(transformers, PROCESSOR_CLASS_NAMES[model_type]).from_pretrained(name)
    inputs = processor(list(read_video_frames(video_path, FEATURE_TIMES)), return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(name)
    return F.normalize(model.get_image_features(**inputs).pooler_output).numpy()


def make_random_weights(shapes):
    """Returns a PyTorch state dict with a weight and a bias for each layer name in `shapes`."""
    torch.manual_seed(0)
    weights = {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = torch.randn(shape) * (2 / np.prod(shape[1:])) ** 0.5
        weights[f"{name}.bias"] = 0.1 * torch.randn(shape[0])
    return weights


def get_weight_and_bias(weights, layer_name):
    return weights[f"{layer_name}.weight"], weights[f"{layer_name}.bias"]


def compute_vgg_reference(weights, video_path):
    """Returns fc7. timm's transform resizes 130 x 90 to 369 x 256, and crops from (72, 16)."""
    images = [
        Image.fromarray(frame).resize((369, 256), Image.BILINEAR).crop((72, 16, 296, 240))
        for frame in read_video_frames(video_path, FEATURE_TIMES)
    ]
    x = (np.stack(images) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    x = torch.tensor(x).float().permute(0, 3, 1, 2)
    for stage in VGG_STAGES:
        for index in stage:
            x = F.conv2d(x, *get_weight_and_bias(weights, f"features.{index}"), padding=1).relu()
        x = F.max_pool2d(x, 2)
    for name in ("pre_logits.fc1", "pre_logits.fc2"):
        x = F.conv2d(x, *get_weight_and_bias(weights, name)).relu()
    return F.normalize(x.flatten(1)).numpy()


def compute_c3d_reference(weights, video_path):
    """Returns fc7 for the clips around frames 6 and 19.

    The first clip is shifted to start with the video, and the second extends beyond its end.
    """
    frames = np.stack(
        [
            Image.fromarray(frame).resize((171, 128), Image.BILINEAR).crop((29, 8, 141, 120))
            for frame in read_video_frames(video_path, np.arange(27) / 25)
        ]
    )
    x = np.stack([frames[:16], frames[11:]])[..., [2, 1, 0]] - np.array([90, 98, 102])
    x = torch.tensor(x).float().permute(0, 4, 1, 2, 3)
    for stage_index, stage in enumerate(C3D_STAGES):
        for name in stage:
            x = F.conv3d(x, *get_weight_and_bias(weights, name), padding=1).relu()
        window = (1, 2, 2) if stage_index == 0 else 2
        x = F.max_pool3d(x, window, padding=(0, 1, 1) if stage_index == 4 else 0)
    for name in ("fc6", "fc7"):
        x = F.linear(x.flatten(1), *get_weight_and_bias(weights, name)).relu()
    return F.normalize(x).numpy()


def convert_to_flax_checkpoint(model):
    """Returns the msgpack file that transformers 4 would save for the PyTorch `model`."""
    params = {}
    for name, tensor in model.state_dict().items():
        module_name = name.removesuffix(".weight")
        value = tensor.numpy()
        if module_name == name:
            params[name] = value
        elif isinstance(model.get_submodule(module_name), torch.nn.Embedding):
            params[f"{module_name}.embedding"] = value
        elif value.ndim == 1:
            params[f"{module_name}.scale"] = value
        elif value.ndim == 2:
            params[f"{module_name}.kernel"] = value.T
        else:
            params[f"{module_name}.kernel"] = value.transpose(2, 3, 1, 0)
    return msgpack_serialize(unflatten_dict(params, sep="."))


@pytest.mark.parametrize("model_type", ["clip", "siglip"])
def test_contrastive_encoder_matches_transformers(
    tmp_path, video_path, extract_features, model_type
):
    directory = tmp_path / model_type
    save_contrastive_model(directory, model_type)
    expected = compute_contrastive_reference(directory, model_type, video_path)
    np.testing.assert_allclose(extract_features(directory), expected, atol=1e-5)


def test_clip_encoder_loads_flax_checkpoint(tmp_path, video_path, extract_features):
    directory = tmp_path / "clip"
    model = save_contrastive_model(directory, "clip")
    expected = compute_contrastive_reference(directory, "clip", video_path)
    (directory / "model.safetensors").unlink()
    (directory / "flax_model.msgpack").write_bytes(convert_to_flax_checkpoint(model))
    np.testing.assert_allclose(extract_features(directory), expected, atol=1e-5)


def test_pretrained_siglip_matches_transformers(video_path, extract_features):
    name = require_pretrained_model(DEFAULT_VIDEO_ENCODER)
    expected = compute_contrastive_reference(name, "siglip", video_path)
    np.testing.assert_allclose(extract_features(name), expected, atol=1e-5)
    bfloat16_cosines = (extract_features(name, "bfloat16") * expected).sum(axis=1)
    assert bfloat16_cosines.min() > 0.9999


def test_pretrained_siglip_is_robust_to_decoder_scaling(shared):
    video = VideoReader(shared / "videos" / "car-detection.mp4")
    encoder = FrameEncoder(require_pretrained_model(DEFAULT_VIDEO_ENCODER), None, "auto")
    pipeline = encoder.build_pipeline()
    [decoder_frame] = pipeline.read_inputs(video, [6.0])
    [pillow_frame] = ResizeTransform((224, 224), Image.BICUBIC).read_resized_frames(video, [6.0])
    assert (decoder_frame != pillow_frame).any()
    features = pipeline.encode_batch(np.stack([decoder_frame, pillow_frame]))
    decoder_vector, pillow_vector = normalize_l2(np.asarray(features))
    assert decoder_vector @ pillow_vector > 0.997


def test_pretrained_vgg_matches_pytorch(video_path, extract_features):
    directory = fetch_model_directory(require_pretrained_model(VGG16_REPO_ID))
    expected = compute_vgg_reference(load_file(directory / "model.safetensors"), video_path)
    np.testing.assert_allclose(extract_features("vgg16"), expected, atol=1e-5)


def test_joined_vgg_and_c3d_match_pytorch(tmp_path, video_path, extract_features):
    vgg_shapes = {f"features.{index}": (4, 4, 3, 3) for stage in VGG_STAGES for index in stage}
    vgg_shapes["features.0"] = (4, 3, 3, 3)
    vgg_shapes |= {"pre_logits.fc1": (16, 4, 7, 7), "pre_logits.fc2": (12, 16, 1, 1)}
    vgg_weights = make_random_weights(vgg_shapes)
    save_json(tmp_path / "vgg" / "config.json", {"architecture": "vgg16"})
    save_file(vgg_weights, tmp_path / "vgg" / "model.safetensors")

    c3d_shapes = {name: (3, 3, 3, 3, 3) for stage in C3D_STAGES for name in stage}
    c3d_shapes |= {"fc6": (16, 48), "fc7": (20, 16), "fc8": (5, 20)}
    c3d_weights = make_random_weights(c3d_shapes)
    save_file(c3d_weights, tmp_path / "c3d.safetensors")

    features = extract_features(f"{tmp_path / 'vgg'}+c3d", weights=tmp_path / "c3d.safetensors")
    vgg_expected = compute_vgg_reference(vgg_weights, video_path)
    c3d_expected = compute_c3d_reference(c3d_weights, video_path)
    expected = np.hstack([vgg_expected, c3d_expected]) / np.sqrt(2)
    np.testing.assert_allclose(np.linalg.norm(expected, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(features, expected, atol=1e-5)


def test_c3d_requires_weights(extract_features):
    with pytest.raises(UserError, match="c3d needs --encoder-weights"):
        extract_features("c3d")


def test_c3d_rejects_pickled_weights(tmp_path, extract_features):
    torch.save({"conv1.weight": torch.ones(1)}, tmp_path / "c3d.pickle")
    with pytest.raises(UserError, match=r"c3d\.pickle is not a safetensors file"):
        extract_features("c3d", weights=tmp_path / "c3d.pickle")


@pytest.mark.parametrize(
    ("name", "message"),
    [("c3d", r"other\.safetensors do not fit C3d"), ("pixels", "only for c3d")],
)
def test_encoder_rejects_weights_of_other_model(tmp_path, extract_features, name, message):
    save_file({"stem.weight": torch.ones(1)}, tmp_path / "other.safetensors")
    with pytest.raises(UserError, match=message):
        extract_features(name, weights=tmp_path / "other.safetensors")


def test_encoder_rejects_unknown_name(extract_features):
    with pytest.raises(UserError, match="'pixel' cannot encode video"):
        extract_features("pixel")


def test_encoder_rejects_nan_features_before_caching(tmp_path, extract_features):
    model = save_contrastive_model(tmp_path / "clip", "clip")
    model.visual_projection.weight.data[0, 0] = np.nan
    model.save_pretrained(tmp_path / "clip")
    with pytest.raises(UserError, match="NaN"):
        extract_features(tmp_path / "clip")
    assert not list(tmp_path.rglob("*.npz"))
