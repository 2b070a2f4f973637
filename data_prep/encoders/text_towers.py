"""The text towers of BERT, CLIP and SigLIP, which return a vector for each text and each token.

Each tower's `PARAM_NAME_MAP` maps the tensor names of its PyTorch checkpoint, as regular
expressions, to its own parameter paths. `weights.read_tower_params` applies the map.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from data_prep.encoders.transformer import (
    ACTIVATIONS,
    MixedPrecisionDense,
    TransformerConfig,
    TransformerEncoder,
)

TokenIds = Int[Array, "batch tokens"]
TokenMask = Bool[Array, "batch tokens"]
# The texts' embeddings, and the last hidden state of each token.
TextTowerOutputs = tuple[Float[Array, "batch width"], Float[Array, "batch tokens hidden"]]

_BERT_PREFIX = r"(?:bert\.|roberta\.)?"
_BERT_LAYER_PREFIX = _BERT_PREFIX + r"encoder\.layer\.(\d+)\."
# The activations of a Dense module, by the class names that sentence-transformers saves. The first
# is its default.
HEAD_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "torch.nn.modules.activation.Tanh": jnp.tanh,
    "torch.nn.modules.activation.GELU": ACTIVATIONS["gelu"],
    "torch.nn.modules.activation.ReLU": nn.relu,
    "torch.nn.modules.linear.Identity": lambda x: x,
}


class DenseHeadLayer(NamedTuple):
    """A Dense module of sentence-transformers.

    Attributes:
        subdirectory: The directory of its weights within the model's, such as `2_Dense`.
        output_width: The size of its output.
        use_bias: Whether it has a bias.
        activation: A key of `HEAD_ACTIVATIONS`.
    """

    subdirectory: str
    output_width: int
    use_bias: bool
    activation: str


class NormalizeHeadLayer(NamedTuple):
    """A Normalize module of sentence-transformers, which scales vectors to unit length."""


type HeadLayer = DenseHeadLayer | NormalizeHeadLayer


class TextTower(nn.Module):
    """The base class of the text towers, with their token and position embeddings.

    Attributes:
        config: The transformer's dimensions.
        vocabulary_size: The number of token embeddings.
        position_count: The number of position embeddings.
        output_width: The size of a text's embedding.
    """

    config: TransformerConfig
    vocabulary_size: int
    position_count: int
    output_width: int

    # The map of CLIP and SigLIP. `BertTower` overrides it.
    PARAM_NAME_MAP: ClassVar[dict[str, str]] = {
        r"text_model\.embeddings\.(token|position)_embedding": r"\1_embed",
        r"text_model\.encoder\.layers": "layers",
        r"text_model\.final_layer_norm": "norm",
        r"text_model\.head|text_projection": "head",
    }

    def embed_tokens(
        self, token_ids: TokenIds, first_position: int = 0
    ) -> Float[Array, "batch tokens hidden"]:
        """Returns the embeddings of `token_ids` plus those of positions from `first_position`."""
        hidden_size = self.config.hidden_size
        token_embedding = nn.Embed(self.vocabulary_size, hidden_size, name="token_embed")
        position_embedding = nn.Embed(self.position_count, hidden_size, name="position_embed")
        positions = first_position + jnp.arange(token_ids.shape[1])
        return token_embedding(token_ids) + position_embedding(positions)


class BertTower(TextTower):
    """BERT or RoBERTa, followed by the pooling and the head of sentence-transformers.

    Attributes:
        token_type_count: The number of token type embeddings. Only the first is used.
        first_position: The position of the first token. RoBERTa starts at its padding id plus 1.
        pooling: The modes of `pool_tokens`, whose vectors are concatenated.
        head: The layers that follow the pooling.
    """

    token_type_count: int = 2
    first_position: int = 0
    pooling: tuple[str, ...] = ("mean",)
    head: tuple[HeadLayer, ...] = ()

    PARAM_NAME_MAP: ClassVar[dict[str, str]] = {
        _BERT_PREFIX + r"embeddings\.word_embeddings": "token_embed",
        _BERT_PREFIX + r"embeddings\.position_embeddings": "position_embed",
        _BERT_PREFIX + r"embeddings\.token_type_embeddings": "type_embed",
        _BERT_PREFIX + r"embeddings\.LayerNorm": "norm",
        _BERT_LAYER_PREFIX + r"attention\.self\.(\w)\w+": r"layers.\1.self_attn.\2_proj",
        _BERT_LAYER_PREFIX + r"attention\.output\.dense": r"layers.\1.self_attn.out_proj",
        _BERT_LAYER_PREFIX + r"attention\.output\.LayerNorm": r"layers.\1.layer_norm1",
        _BERT_LAYER_PREFIX + r"intermediate\.dense": r"layers.\1.mlp.fc1",
        _BERT_LAYER_PREFIX + r"output\.dense": r"layers.\1.mlp.fc2",
        _BERT_LAYER_PREFIX + r"output\.LayerNorm": r"layers.\1.layer_norm2",
    }

    @nn.compact
    def __call__(self, token_ids: TokenIds, valid_mask: TokenMask) -> TextTowerOutputs:
        """Returns the text and token vectors of `token_ids`. `valid_mask` excludes padding."""
        x = self.embed_tokens(token_ids, self.first_position)
        type_embedding = nn.Embed(self.token_type_count, x.shape[-1], name="type_embed")
        x += type_embedding(jnp.zeros_like(token_ids))
        x = self.config.create_layer_norm("norm")(x)
        encoder = TransformerEncoder(self.config, use_pre_norm=False, name="layers")
        token_vectors = encoder(x, valid_mask[:, None, None, :])

        x = jnp.hstack([pool_tokens(token_vectors, valid_mask, mode) for mode in self.pooling])
        for layer in self.head:
            if isinstance(layer, DenseHeadLayer):
                dense = MixedPrecisionDense(
                    layer.output_width, layer.use_bias, name=layer.subdirectory
                )
                x = HEAD_ACTIVATIONS[layer.activation](dense(x))
            else:
                x /= jnp.linalg.norm(x, axis=1, keepdims=True)
        return x[:, : self.output_width], token_vectors


class ClipTextTower(TextTower):
    """CLIP's text tower. Attention is causal, so the last token represents the whole text."""

    @nn.compact
    def __call__(self, token_ids: TokenIds, valid_mask: TokenMask) -> TextTowerOutputs:
        """Returns the text and token vectors of `token_ids`. `valid_mask` excludes padding."""
        causal_mask = nn.make_causal_mask(token_ids, dtype=bool)
        x = self.embed_tokens(token_ids)
        x = TransformerEncoder(self.config, name="layers")(x, causal_mask)
        token_vectors = self.config.create_layer_norm("norm")(x)
        last_token = pool_tokens(token_vectors, valid_mask, "lasttoken")
        head = MixedPrecisionDense(self.output_width, use_bias=False, name="head")
        return head(last_token), token_vectors


class SiglipTextTower(TextTower):
    """SigLIP's text tower. As in its training, texts are padded to full length and not masked."""

    @nn.compact
    def __call__(self, token_ids: TokenIds, valid_mask: TokenMask) -> TextTowerOutputs:
        """Returns the text and token vectors of `token_ids`. `valid_mask` is not used."""
        x = self.embed_tokens(token_ids)
        x = TransformerEncoder(self.config, name="layers")(x)
        token_vectors = self.config.create_layer_norm("norm")(x)
        head = MixedPrecisionDense(self.output_width, name="head")
        return head(token_vectors[:, -1]), token_vectors


def pool_tokens(
    token_vectors: Float[Array, "batch tokens hidden"], valid_mask: TokenMask, mode: str
) -> Float[Array, "batch hidden"]:
    """Returns one vector for each text.

    Args:
        token_vectors: The last hidden states.
        valid_mask: False for padding, which follows the valid tokens.
        mode: A pooling mode of sentence-transformers.

    Raises:
        ValueError: If `mode` is unknown.
    """
    mask = valid_mask[..., None]
    match mode:
        case "cls":
            return token_vectors[:, 0]
        case "lasttoken":
            return token_vectors[jnp.arange(len(token_vectors)), valid_mask.sum(axis=1) - 1]
        case "max":
            return token_vectors.max(axis=1, where=mask, initial=-jnp.inf)
        case "mean":
            return token_vectors.mean(axis=1, where=mask)
        case "mean_sqrt_len_tokens":
            return token_vectors.sum(axis=1, where=mask) / jnp.sqrt(mask.sum(axis=1))
        case "weightedmean":
            weights = mask * jnp.arange(1, token_vectors.shape[1] + 1)[:, None]
            return (token_vectors * weights).sum(axis=1) / weights.sum(axis=1)
    raise ValueError(f"unknown pooling mode {mode!r}")
