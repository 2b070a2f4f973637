"""Ensemble layers for the reference implementations, and the loading of Flax weights into them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

FlaxParams = dict[str, Any]


class TorchEnsembleLinear(nn.Module):
    """One linear layer for each ensemble member, applied as one batched matrix product."""

    def __init__(self, member_count: int, input_width: int, output_width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(member_count, input_width, output_width))
        self.bias = nn.Parameter(torch.zeros(member_count, output_width))

    def forward(self, x: Tensor) -> Tensor:
        """Maps `x` from `[members, ..., input_width]` to `[members, ..., output_width]`."""
        rows = torch.baddbmm(self.bias[:, None], x.flatten(1, -2), self.weight)
        return rows.view(*x.shape[:-1], -1)


class TorchEnsembleLayerNorm(nn.Module):
    """One layer normalization for each ensemble member."""

    def __init__(self, member_count: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(member_count, width))
        self.bias = nn.Parameter(torch.zeros(member_count, width))

    def forward(self, x: Tensor) -> Tensor:
        """Normalizes the last axis of `x`, `[members, labels, clips, width]`."""
        normalized = nn.functional.layer_norm(x, x.shape[-1:], eps=1e-6)
        return torch.addcmul(self.bias[:, None, None], normalized, self.weight[:, None, None])


def assign_parameter(parameter: Tensor, value: Any) -> None:
    """Copies the NumPy or JAX array `value` into `parameter`."""
    parameter.data.copy_(torch.tensor(np.array(value)))


def load_layer(layer: nn.Module, params: FlaxParams) -> None:
    """Copies the `params` of one Flax layer into `layer`, transposing the kernel if needed."""
    [weight] = (params[name] for name in ("embedding", "kernel", "scale") if name in params)
    assign_parameter(layer.weight, weight.T if isinstance(layer, nn.Linear | nn.Conv1d) else weight)
    if "bias" in params:
        assign_parameter(layer.bias, params["bias"])


def load_named_layers(model: nn.Module, params: FlaxParams, *names: str) -> None:
    """Loads the attributes `names` of `model` from the entries of `params` with those names."""
    for name in names:
        load_layer(getattr(model, name), params[name])


def load_module_dict(layers: nn.ModuleDict, params: FlaxParams) -> None:
    """Loads all of `params` into `layers`, whose nested keys are the Flax module names."""
    for name, layer_params in params.items():
        if isinstance(layers[name], nn.ModuleDict):
            load_module_dict(layers[name], layer_params)
        else:
            load_layer(layers[name], layer_params)
