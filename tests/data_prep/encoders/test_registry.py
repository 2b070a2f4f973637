"""Tests of the default text encoder for a video encoder."""

import pytest

from data_prep.encoders.names import DEFAULT_TEXT_ENCODER
from data_prep.encoders.registry import select_default_text_encoder
from tests.helpers.tiny_media import save_json


def test_select_default_text_encoder_learns_words_for_pixels():
    assert select_default_text_encoder("pixels") == "words"


@pytest.mark.parametrize("video_encoder", [None, "vgg16", "vgg16+c3d", "i3d"])
def test_select_default_text_encoder_falls_back_without_text_tower(video_encoder):
    assert select_default_text_encoder(video_encoder) == DEFAULT_TEXT_ENCODER


@pytest.mark.parametrize("model_type", ["clip", "siglip"])
def test_select_default_text_encoder_uses_text_tower(tmp_path, model_type):
    save_json(tmp_path / "config.json", {"model_type": model_type})
    assert select_default_text_encoder(str(tmp_path)) == str(tmp_path)
