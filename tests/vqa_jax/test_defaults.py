"""Tests that every model, loss and method takes its defaults from `vqa_jax.defaults`."""

import dataclasses
import inspect

import pytest

from vqa_jax import defaults
from vqa_jax.task import QA


@pytest.mark.parametrize(
    ("component", "hyperparameters"),
    [
        (QA.models["attend"], defaults.AttendHyperparameters()),
        (QA.models["e_mn"], defaults.EMNHyperparameters()),
        (QA.models["e_vqa"], defaults.EVQAHyperparameters()),
        (QA.models["e_sa"], defaults.ESAHyperparameters()),
        (QA.models["e_ss"], defaults.ESSHyperparameters()),
        (QA.models["retrieval"], defaults.RetrievalHyperparameters()),
        (QA.losses["cross_entropy"], defaults.CrossEntropyHyperparameters()),
        (QA.methods["self_paced"], defaults.SelfPacedHyperparameters()),
        (QA.methods["sift"], defaults.QASiftHyperparameters()),
    ],
)
def test_component_defaults_equal_its_hyperparameters(component, hyperparameters):
    component_defaults = {
        name: parameter.default
        for name, parameter in inspect.signature(component).parameters.items()
        if parameter.default is not parameter.empty
        and name not in ("parent", "name", "learns_evidence")
    }
    assert component_defaults == dataclasses.asdict(hyperparameters)
