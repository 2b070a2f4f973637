"""Tests the migration of stored configs."""

import pytest

from core_jax.schema import FORMAT_VERSION
from vidsift.config import load_config
from vidsift.runs import migrations
from vidsift.runs.directory import flatten_config


@pytest.mark.parametrize("stored_name", ["span", "morp_jax.models.span:Span"])
@pytest.mark.parametrize("format_version", range(1, FORMAT_VERSION + 1))
def test_migrate_config_fills_unrecorded_model_fields(format_version, stored_name):
    config = load_config("moments").to_dict() | {"model": {"name": stored_name, "width": 8}}
    model = migrations.migrate_config(config, format_version)["model"]
    assert model.items() >= {"width": 8, "members": 4, "saliency": False, "cosine": False}.items()
    assert model.keys() == load_config("moments").model.to_dict().keys()


def test_migrate_config_leaves_user_model_unchanged():
    config = load_config("qa").to_dict() | {"model": {"name": "config.py:Net"}}
    assert migrations.migrate_config(config, FORMAT_VERSION) == config


@pytest.mark.parametrize("model_name", migrations.FORMAT_2_MODEL_DEFAULTS)
def test_restore_previous_defaults_follows_stored_config(model_name):
    task_name = "qa" if model_name == "attend" else "moments"
    config = load_config(f"{task_name}:{model_name}")
    current = config.to_dict()
    config.update_from_flattened_dict(migrations.FORMAT_2_MODEL_DEFAULTS[model_name])
    previous = config.to_dict()
    defaults = flatten_config(current)
    assert migrations.restore_previous_defaults(current, previous, defaults) == previous
    assert migrations.restore_previous_defaults(current, current, defaults) == current
