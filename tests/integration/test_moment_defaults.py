"""The moments config and the components that it names have the same defaults."""

import inspect

import pytest

from morp_jax.task import Moments
from vidsift.config import load_config


@pytest.mark.parametrize(
    ("group", "name", "component"),
    [
        *(("model", name, model) for name, model in Moments.models.items()),
        *(("loss", name, loss) for name, loss in Moments.losses.items()),
        *(("method", name, method) for name, method in Moments.methods.items()),
    ],
)
def test_component_defaults_match_config(group, name, component):
    config_values = load_config(f"moments:{name}").to_dict()[group]
    del config_values["name"]
    parameters = inspect.signature(component).parameters
    assert {field: parameters[field].default for field in config_values} == config_values


@pytest.mark.parametrize(
    ("options", "expected_loss"),
    [
        ("span", "softmax"),
        ("detr", "matching"),
        ("tan2d", "scaled_iou"),
        ("sift,VSLNet", "boundary"),
        ("vslnet,iou", "iou"),
    ],
)
def test_model_preset_selects_default_loss(options, expected_loss):
    expected_config = load_config(f"moments:{expected_loss}")
    assert load_config(f"moments:{options}").loss.to_dict() == expected_config.loss.to_dict()
