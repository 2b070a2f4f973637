"""The transformer encoder of BERT, CLIP and SigLIP. It is only for inference, with no dropout."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

# By the values of `hidden_act` in transformers.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_new": nn.gelu,
    "gelu_pytorch_tanh": nn.gelu,
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "relu": nn.relu,
}

AttentionMask = Bool[Array, "#batch 1 #queries keys"]


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    """A transformer's settings. The attribute names are the keys of transformers' `config.json`.

    Attributes:
        hidden_size: The size of a token's hidden state.
        intermediate_size: The hidden size of the MLP.
        num_hidden_layers: The number of blocks.
        num_attention_heads: The number of attention heads.
        hidden_act: The MLP's activation, a key of `ACTIVATIONS`.
        layer_norm_eps: The epsilon of every layer normalization.
    """

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    hidden_act: str
    layer_norm_eps: float

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Returns the settings in `config`, whose other keys are ignored."""
        return cls(**{field.name: config[field.name] for field in dataclasses.fields(cls)})

    def create_layer_norm(self, name: str) -> nn.LayerNorm:
        """Returns a layer normalization called `name`, with the two-pass variance."""
        return nn.LayerNorm(self.layer_norm_eps, use_fast_variance=False, name=name)


class MixedPrecisionDense(nn.Module):
    """A linear layer that multiplies in the dtype of its kernel, and accumulates in float32.

    Attributes:
        features: The size of the output.
        use_bias: Whether a bias is added.
    """

    features: int
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch features"]:
        """Returns the projection of the last axis of `x`."""
        kernel = self.param("kernel", nn.linear.default_kernel_init, (x.shape[-1], self.features))
        # XLA's fast bfloat16 kernel for CPUs supports only the product of two matrices.
        rows = x.reshape(-1, x.shape[-1]).astype(kernel.dtype)
        outputs = jnp.dot(rows, kernel, preferred_element_type=jnp.float32)
        if self.use_bias:
            outputs += self.param("bias", nn.initializers.zeros, (self.features,))
        return outputs.reshape(*x.shape[:-1], self.features)


def compute_multi_head_attention(
    query: Float[Array, "batch queries width"],
    key: Float[Array, "batch keys width"],
    value: Float[Array, "batch keys width"],
    head_count: int,
    mask: AttentionMask | None = None,
) -> Float[Array, "batch queries width"]:
    """Returns scaled dot-product attention with the heads concatenated, without any projection.

    Args:
        query: The projected queries.
        key: The projected keys.
        value: The projected values.
        head_count: The number of heads into which the last axis is split.
        mask: False where a query must not attend to a key.
    """

    def split_heads(x: Array) -> Array:
        return x.reshape(*x.shape[:2], head_count, -1)

    outputs = nn.dot_product_attention(
        split_heads(query), split_heads(key), split_heads(value), mask=mask
    )
    return outputs.reshape(query.shape)


class MlpBlock(nn.Module):
    """The feed-forward sublayer, with the dimensions and the activation of `config`."""

    config: TransformerConfig

    @nn.compact
    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        """Returns the MLP's output for `x`."""
        x = MixedPrecisionDense(self.config.intermediate_size, name="fc1")(x)
        x = ACTIVATIONS[self.config.hidden_act](x)
        return MixedPrecisionDense(self.config.hidden_size, name="fc2")(x)


class SelfAttention(nn.Module):
    """The multi-head self-attention sublayer, with the number of heads of `config`."""

    config: TransformerConfig

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch tokens width"], mask: AttentionMask | None
    ) -> Float[Array, "batch tokens width"]:
        """Returns the attention of `x` to itself, restricted by `mask`."""
        width = x.shape[-1]
        query = MixedPrecisionDense(width, name="q_proj")(x)
        key = MixedPrecisionDense(width, name="k_proj")(x)
        value = MixedPrecisionDense(width, name="v_proj")(x)
        x = compute_multi_head_attention(query, key, value, self.config.num_attention_heads, mask)
        return MixedPrecisionDense(width, name="out_proj")(x)


class TransformerBlock(nn.Module):
    """Self-attention and an MLP, each in a residual connection. See `TransformerEncoder`."""

    config: TransformerConfig
    use_pre_norm: bool

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch tokens width"], mask: AttentionMask | None
    ) -> Float[Array, "batch tokens width"]:
        """Returns the block's output for `x`, with attention restricted by `mask`."""
        attention = SelfAttention(self.config, name="self_attn")
        mlp = MlpBlock(self.config, name="mlp")
        attention_norm = self.config.create_layer_norm("layer_norm1")
        mlp_norm = self.config.create_layer_norm("layer_norm2")
        if self.use_pre_norm:
            x += attention(attention_norm(x), mask)
            return x + mlp(mlp_norm(x))
        x = attention_norm(x + attention(x, mask))
        return mlp_norm(x + mlp(x))


class TransformerEncoder(nn.Module):
    """A stack of `TransformerBlock`.

    Attributes:
        config: The dimensions and the number of blocks.
        use_pre_norm: Whether each sublayer's input is normalized, as in CLIP and SigLIP. If False,
            each residual sum is normalized, as in BERT.
    """

    config: TransformerConfig
    use_pre_norm: bool = True

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch tokens width"], mask: AttentionMask | None = None
    ) -> Float[Array, "batch tokens width"]:
        """Returns the last hidden states for `x`, with attention restricted by `mask`."""
        block_names = [str(index) for index in range(self.config.num_hidden_layers)]
        if self.is_initializing():
            for name in block_names:
                x = TransformerBlock(self.config, self.use_pre_norm, name=name)(x, mask)
            return x
        # One jitted block is traced once for all layers. That tracing is a tenth of the time of a
        # first query.
        apply_block = jax.jit(TransformerBlock(self.config, self.use_pre_norm, parent=None).apply)
        params = self.variables.get("params", {})
        for name in block_names:
            x = apply_block({"params": params.get(name, {})}, x, mask)
        return x
