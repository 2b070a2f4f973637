"""Tests of fetching a model's files. They use only local directories and loopback addresses."""

import os
import selectors
import socket

import huggingface_hub
import pytest
import transformers

from core_jax.errors import UserError
from data_prep.encoders import hub
from tests.helpers.mock_server import run_mock_server
from tests.helpers.tiny_media import save_contrastive_model, save_json


@pytest.fixture
def sharded_model_directory(tmp_path):
    model = save_contrastive_model(tmp_path, "clip")
    (tmp_path / "model.safetensors").unlink()
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    (tmp_path / "model_old.safetensors").touch()
    return tmp_path


def list_shards(directory):
    return sorted(directory.glob("model-*-of-*.safetensors"))


def test_fetch_weights_ignores_other_safetensors_files(tmp_path):
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "model_old.safetensors").touch()
    assert hub.fetch_weights(str(tmp_path)) == [tmp_path / "model.safetensors"]


def test_fetch_weights_returns_all_shards(sharded_model_directory):
    shards = list_shards(sharded_model_directory)
    assert len(shards) > 1
    assert hub.fetch_weights(str(sharded_model_directory)) == shards


def test_fetch_weights_rejects_missing_shard(sharded_model_directory):
    missing_shard = list_shards(sharded_model_directory)[0]
    missing_shard.unlink()
    with pytest.raises(UserError, match=f"weight_map lists {missing_shard.name}"):
        hub.fetch_weights(str(sharded_model_directory))


def test_fetch_weights_prefers_file_named_in_config(sharded_model_directory):
    directory = sharded_model_directory
    save_json(directory / "config.json", {"transformers_weights": "model_old.safetensors"})
    assert hub.fetch_weights(str(directory)) == [directory / "model_old.safetensors"]


@pytest.mark.parametrize("model_type", ["clip", "siglip"])
@pytest.mark.parametrize("tower_name", ["text", "vision"])
def test_read_tower_config_has_defaults_of_transformers(tmp_path, model_type, tower_name):
    save_json(tmp_path / "config.json", {"model_type": model_type})
    model_config = transformers.AutoConfig.from_pretrained(tmp_path)
    expected = getattr(model_config, f"{tower_name}_config").to_dict()
    config = hub.read_tower_config(tmp_path, tower_name)
    common_keys = (config.keys() & expected.keys()) - {"model_type"}
    assert len(common_keys) >= 8
    assert {key: config[key] for key in common_keys} == {key: expected[key] for key in common_keys}


def test_fetch_limits_timeout_that_would_overflow_socket_poll(tmp_path, monkeypatch):
    def download_snapshot(name, allow_patterns, revision):
        client_socket, server_socket = socket.socketpair()
        with client_socket, server_socket, selectors.DefaultSelector() as selector:
            selector.register(client_socket, selectors.EVENT_WRITE)
            assert selector.select(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
        return tmp_path

    (tmp_path / "model.safetensors").touch()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(hub, "snapshot_download", download_snapshot)
    assert hub.fetch_model_directory("nobody/not-cached") == tmp_path


def test_fetch_reports_proxy_error_without_credentials(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with run_mock_server(lambda _: (403, {}, b"")) as proxy:
        authority = proxy.url.removeprefix("http://")
        monkeypatch.setenv("HTTPS_PROXY", f"http://user:secret@{authority}")
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"https://{authority}")
        huggingface_hub.close_session()  # A session reads the proxy settings when it is created.
        try:
            with pytest.raises(
                UserError, match=r"proxy refused .*403.* Check HTTPS_PROXY"
            ) as error:
                hub.fetch_model_type("owner/model")
        finally:
            huggingface_hub.close_session()
    assert {request.path for request in proxy.requests} == {authority}
    assert "secret" not in str(error.value)
