"""Tests that each setting of a model is either applied as its own library does, or rejected."""

import contextlib
import dataclasses
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from core_jax.errors import UserError
from core_jax.io.tables import write_table
from core_jax.kernels.normalization import normalize_l2
from core_jax.schema import DatasetMetadata, require_same_inputs
from data_prep.dataset.query_encoding import QueryEncoder
from data_prep.dataset.sources import FeatureFileSource, VideoFileSource
from data_prep.encoders.hub import read_settings_json
from data_prep.encoders.registry import load_text_encoder
from data_prep.encoders.settings import text as text_settings
from data_prep.encoders.settings.image import read_image_settings
from data_prep.encoders.video import FrameEncoder
from data_prep.extraction import Extractor
from data_prep.label_readers import QA_READER
from data_prep.prepare import prepare_dataset
from data_prep.video.decoding import read_video_frames
from tests.helpers.tiny_media import save_bert, save_contrastive_model, save_json, write_video

TEXTS = ["a b", "z y x w v u t s r q"]
PROCESSOR_FILE = "preprocessor_config.json"
SENTENCE_FILE = "config_sentence_transformers.json"
POOLING_FILE = "1_Pooling/config.json"
PROMPT_SETTINGS = {"prompts": {"query": "k "}, "default_prompt_name": "query"}


def list_modules(*type_names):
    """Returns a `modules.json` of a Transformer that is followed by `type_names`."""
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, name in enumerate(type_names, start=1):
        modules.append({"path": f"{index}_{name}", "type": f"sentence_transformers.models.{name}"})
    return modules


@pytest.fixture(scope="module")
def models_directory(tmp_path_factory):
    """A directory with an unmodified model of each type."""
    directory = tmp_path_factory.mktemp("models")
    save_contrastive_model(directory / "clip", "clip")
    save_contrastive_model(directory / "siglip", "siglip")
    save_bert(directory / "bert")
    save_json(directory / "bert" / POOLING_FILE, {"embedding_dimension": 16})
    save_json(directory / "bert" / "modules.json", list_modules("Pooling"))
    save_json(directory / "vgg16" / "config.json", {"architecture": "vgg16"})
    return directory


@pytest.fixture
def copy_model(models_directory, tmp_path):
    """`copy_model(model_type, {file_name: changes})` returns a copy with edited JSON files.

    A dict of changes updates its file, and any other value replaces it.
    """

    def copy_with_edits(model_type, edits=None):
        directory = shutil.copytree(models_directory / model_type, tmp_path / model_type)
        for file_name, changes in (edits or {}).items():
            path = directory / file_name
            content = read_settings_json(path) | changes if isinstance(changes, dict) else changes
            save_json(path, content)
        return directory

    return copy_with_edits


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    frame = np.random.default_rng(0).integers(256, size=(48, 70, 3), dtype=np.uint8)
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", [0], 2, lambda _: frame)


def extract_features(model_directory, video_path, **options):
    cache_directory = model_directory.parent / "cache"
    extractor = Extractor(
        str(model_directory), cache=cache_directory, precision="float32", **options
    )
    return extractor(video_path).features


@torch.no_grad()
def compute_image_reference(model_directory, video_path):
    """Returns transformers' unit vector for the first frame."""
    processor = transformers.CLIPImageProcessorPil.from_pretrained(model_directory)
    inputs = processor(list(read_video_frames(video_path, [0])), return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(model_directory)
    return normalize_l2(model.get_image_features(**inputs).pooler_output.numpy())


@torch.no_grad()
def compute_token_references(model_directory, texts, **tokenizer_options):
    """Returns transformers' last hidden states for each of `texts`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    model = transformers.AutoModel.from_pretrained(model_directory)
    encodings = [tokenizer(text, return_tensors="pt", **tokenizer_options) for text in texts]
    return [model(**encoding).last_hidden_state[0].numpy() for encoding in encodings]


@pytest.mark.parametrize(
    "edits",
    [
        {
            "processor_config.json": {
                "image_processor": {"size": 32, "crop_size": 32, "image_mean": 0.1}
            }
        },
        {PROCESSOR_FILE: {"do_normalize": False}},
        {PROCESSOR_FILE: {"do_center_crop": False, "size": {"height": 32, "width": 32}}},
        {PROCESSOR_FILE: {"size": {"shortest_edge": 41}}},
        {PROCESSOR_FILE: {"rescale_factor": 1 / 127.5}},
    ],
)
def test_processor_settings_match_transformers_despite_legacy_cache(copy_model, video_path, edits):
    directory = copy_model("clip", edits)
    legacy_features = extract_features(directory, video_path, format_version=3)  # Fills the cache.
    expected = compute_image_reference(directory, video_path)
    assert np.abs(legacy_features - expected).max() > 1e-3
    np.testing.assert_allclose(extract_features(directory, video_path), expected, atol=1e-5)
    assert VideoFileSource(video_path.parent, str(directory)).differs_from_legacy()


@pytest.mark.parametrize("has_prompt", [False, True])
def test_format_3_run_accepts_new_dataset_only_with_equal_settings(
    copy_model, tmp_path, has_prompt
):
    edits = {
        "modules.json": list_modules("Pooling", "Normalize"),
        POOLING_FILE: {"pooling_mode_mean_tokens": True},
    }
    if has_prompt:
        edits[SENTENCE_FILE] = PROMPT_SETTINGS
    directory = copy_model("bert", edits)
    np.save(tmp_path / "v.npy", np.eye(8))
    write_table(tmp_path / "test.csv", ["video", "question", "answer"], [["v", TEXTS[0], "yes"]])
    sources = {"video": FeatureFileSource(tmp_path)}
    splits = {"test": tmp_path / "test.csv"}
    metadata = prepare_dataset(
        QA_READER, splits, sources, tmp_path / "data", text_encoder=str(directory)
    ).metadata
    legacy_metadata = dataclasses.replace(metadata, format_version=3, differs_from_legacy=False)
    expected_error = pytest.raises(UserError, match="reading of the encoders' settings")
    with expected_error if has_prompt else contextlib.nullcontext():
        require_same_inputs(legacy_metadata, metadata, "cannot evaluate")


@pytest.mark.parametrize("model_type", ["clip", "siglip"])
def test_cache_key_of_standard_model_equals_legacy_key(models_directory, tmp_path, model_type):
    name = str(models_directory / model_type)
    legacy_extractor = Extractor(name, cache=tmp_path, format_version=3)
    extractor = Extractor(name, cache=tmp_path, format_version=4)
    assert extractor.cache_key == legacy_extractor.cache_key


def test_config_dict_overrides_config_as_in_transformers(copy_model):
    directory = copy_model("clip")
    config = read_settings_json(directory / "config.json")
    config["vision_config_dict"] = config["vision_config"] | {"hidden_act": "relu"}
    save_json(directory / "config.json", config)
    assert transformers.AutoConfig.from_pretrained(directory).vision_config.hidden_act == "relu"
    assert read_image_settings(directory, "clip").tower.config.hidden_act == "relu"


def test_timm_settings_determine_preprocessing(copy_model):
    transform = {"crop_pct": 0.95, "interpolation": "bicubic", "mean": [0.1, 0.2, 0.3]}
    directory = copy_model("vgg16", {"config.json": {"pretrained_cfg": transform}})
    settings = read_image_settings(directory, "vgg16")
    assert settings.resize.target_size == 235
    assert settings.resize.resample == 3  # Pillow's BICUBIC.
    assert settings.mean == (0.1, 0.2, 0.3)


def test_pooling_modes_are_concatenated(copy_model):
    pooling_functions = {
        "max": lambda tokens: tokens.max(axis=0),
        "lasttoken": lambda tokens: tokens[-1],
        "cls": lambda tokens: tokens[0],
        "mean": lambda tokens: tokens.mean(axis=0),
        "mean_sqrt_len_tokens": lambda tokens: tokens.sum(axis=0) / len(tokens) ** 0.5,
        "weightedmean": lambda tokens: np.average(tokens, 0, weights=np.arange(len(tokens)) + 1),
    }
    directory = copy_model("bert", {POOLING_FILE: {"pooling_mode": list(pooling_functions)}})
    expected = [
        np.hstack([pool_tokens(tokens) for pool_tokens in pooling_functions.values()])
        for tokens in compute_token_references(directory, TEXTS)
    ]
    vectors = load_text_encoder(str(directory)).encode_texts(TEXTS)
    np.testing.assert_allclose(vectors, normalize_l2(np.array(expected)), atol=1e-5)


@pytest.mark.parametrize("truncation_side", ["right", "left"])
def test_sentence_transformers_settings_apply_except_in_format_3(copy_model, truncation_side):
    edits = {
        "modules.json": list_modules("Pooling", "Normalize", "Dense", "Normalize"),
        POOLING_FILE: {"pooling_mode_max_tokens": True},
        "3_Dense/config.json": {"in_features": 16, "out_features": 6},
        SENTENCE_FILE: PROMPT_SETTINGS | {"truncate_dim": 5},
        "tokenizer_config.json": {"model_max_length": 8, "truncation_side": truncation_side},
    }
    directory = copy_model("bert", edits)
    weight = np.random.default_rng(0).normal(size=(6, 16)).astype(np.float32)
    bias = weight[:, 0].copy()
    tensors = {"linear.weight": weight, "linear.bias": bias}
    safetensors.numpy.save_file(tensors, directory / "3_Dense" / "model.safetensors")

    prompted_texts = [f"k {text}" for text in TEXTS]
    token_vectors = compute_token_references(directory, prompted_texts, truncation=True)
    pooled = normalize_l2(np.array([tokens.max(axis=0) for tokens in token_vectors]))
    expected = normalize_l2(np.tanh(pooled @ weight.T + bias)[:, :5])
    vectors = load_text_encoder(str(directory)).encode_texts(TEXTS)
    np.testing.assert_allclose(vectors, expected, atol=1e-5)

    token_vectors = compute_token_references(directory, TEXTS)
    legacy_expected = normalize_l2(np.array([tokens.mean(axis=0) for tokens in token_vectors]))
    metadata = DatasetMetadata("moments", (), str(directory), text_width=16, format_version=3)
    legacy_vectors = QueryEncoder.from_metadata(metadata).encode_sentences(TEXTS)
    np.testing.assert_allclose([legacy_vectors[text] for text in TEXTS], legacy_expected, atol=1e-3)


def test_reference_embeddings_reject_setting_before_fetching_weights(copy_model, monkeypatch):
    monkeypatch.delattr(text_settings, "fetch_weights")
    directory = copy_model("bert", {"config.json": {"is_decoder": True}})
    with pytest.raises(UserError, match="is_decoder is true"):
        QueryEncoder(str(directory)).load_reference_embeddings()


def test_reference_embeddings_cache_depends_on_settings(copy_model, tmp_path, monkeypatch):
    def encode_as_zeros(self, texts):
        return np.zeros((len(texts), self.width), np.float32)

    monkeypatch.setattr("data_prep.encoders.text.TextEncoder.encode_texts", encode_as_zeros)
    directory = copy_model("bert")

    def load_embeddings():
        encoder = QueryEncoder(str(directory), cache_directory=tmp_path / "cache")
        return encoder.load_reference_embeddings()

    assert load_embeddings().shape[1] == 16
    save_json(directory / POOLING_FILE, {"pooling_mode": ["mean", "max"]})
    assert load_embeddings().shape[1] == 32


@pytest.mark.parametrize(
    ("model_type", "file_name", "changes", "expected_message"),
    [
        ("clip", PROCESSOR_FILE, {"do_center_crop": False}, "do_center_crop is false"),
        ("clip", PROCESSOR_FILE, {"do_resize": False}, "do_resize is false"),
        ("clip", PROCESSOR_FILE, {"crop_size": 24}, "crop_size is 24"),
        ("clip", PROCESSOR_FILE, {"size": 20}, "size is 20"),
        ("clip", PROCESSOR_FILE, {"size": {"shortest_edge": 32, "longest_edge": 40}}, "size is"),
        ("clip", PROCESSOR_FILE, {"do_flip_channel_order": True}, "do_flip_channel_order is true"),
        ("clip", PROCESSOR_FILE, {"image_processor_type": "Other"}, "image_processor_type is"),
        ("clip", "config.json", {"quantization_config": {"bits": 4}}, "quantization_config is"),
        ("clip", "adapter_config.json", {"r": 8}, "PEFT"),
        ("clip", "modules.json", list_modules("Dense"), "module Dense"),
        ("siglip", "config.json", {"vision_config": {"vision_use_head": False}}, "vision_use_head"),
        ("vgg16", "config.json", {"pretrained_cfg": {"crop_mode": "squash"}}, "crop_mode is"),
    ],
)
def test_image_setting_is_rejected_before_fetching_weights(
    copy_model, monkeypatch, model_type, file_name, changes, expected_message
):
    monkeypatch.delattr("data_prep.encoders.video.fetch_weights")
    with pytest.raises(UserError, match=f"{file_name}.*{expected_message}"):
        FrameEncoder(str(copy_model(model_type, {file_name: changes})), None, "auto")


@pytest.mark.parametrize(
    ("model_type", "file_name", "changes", "expected_message"),
    [
        ("bert", "config.json", {"position_embedding_type": "relative_key"}, "position_embedding"),
        ("bert", "config.json", {"is_decoder": True}, "is_decoder is true"),
        ("bert", "config.json", {"hidden_act": "mish"}, "hidden_act is"),
        ("bert", "config.json", {"auto_map": {"AutoModel": "custom.Model"}}, "auto_map is"),
        ("bert", "tokenizer_config.json", {"tokenizer_class": "Custom"}, "tokenizer_class is"),
        ("bert", "modules.json", list_modules("Pooling", "LayerNorm"), "module LayerNorm"),
        ("bert", POOLING_FILE, {"pooling_mode": "median"}, "pooling_mode is"),
        ("bert", SENTENCE_FILE, {"model_type": "SparseEncoder"}, "model_type is"),
        ("bert", "sentence_bert_config.json", {"processing_kwargs": {"text": {}}}, "processing_"),
        ("clip", "config.json", {"text_config": {"eos_token_id": 7}}, "eos_token_id is 7"),
        ("siglip", "tokenizer_config.json", {"padding_side": "left"}, "padding_side is left"),
    ],
)
def test_text_setting_is_rejected_before_fetching_weights(
    copy_model, monkeypatch, model_type, file_name, changes, expected_message
):
    monkeypatch.delattr(text_settings, "fetch_weights")
    with pytest.raises(UserError, match=f"{file_name}.*{expected_message}"):
        load_text_encoder(str(copy_model(model_type, {file_name: changes})))
