"""The towers of CLIP, SigLIP, VGG-16 and C3D, which map each normalized image or clip to a vector.

Each tower's `PARAM_NAME_MAP` maps the tensor names of its PyTorch checkpoint, as regular
expressions, to its own parameter paths. `weights.read_tower_params` applies the map.
"""

from collections.abc import Iterable
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from core_jax.kernels.precision import get_compute_dtype, is_cpu_platform
from data_prep.encoders.transformer import (
    MixedPrecisionDense,
    MlpBlock,
    TransformerConfig,
    TransformerEncoder,
    compute_multi_head_attention,
)

ImageBatch = Float[Array, "batch height width 3"]
ImageEmbeddings = Float[Array, "batch features"]

# The convolutions between two max-pooling layers. VGG-16's are numbered as in torchvision.
VGG16_STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
C3D_MIDDLE_STAGES = (("conv2",), ("conv3a", "conv3b"), ("conv4a", "conv4b"))


class VisionTransformer(nn.Module):
    """The base class of the CLIP and SigLIP image towers, with their patch and position embeddings.

    Attributes:
        config: The transformer's dimensions.
        patch_size: The side of a patch, in pixels.
        output_width: The size of an image's embedding.
    """

    config: TransformerConfig
    patch_size: int
    output_width: int

    PARAM_NAME_MAP: ClassVar[dict[str, str]] = {
        r"vision_model\.embeddings\.patch_embedding": "patch_proj",
        r"vision_model\.embeddings\.position_embedding": "position_embed",
        r"vision_model\.embeddings\.class_embedding": "class_token",
        r"vision_model\.pre_layrnorm": "first_norm",
        r"vision_model\.encoder\.layers": "layers",
        r"vision_model\.post_layernorm": "norm",
        r"vision_model\.head\.attention|vision_model\.head|visual_projection": "head",
    }

    def embed_patches(
        self, images: ImageBatch, use_bias: bool
    ) -> Float[Array, "batch patches hidden"]:
        """Returns a linear projection of each patch of `images`, with a bias if `use_bias`.

        It equals a convolution whose stride is its kernel size, computed as one matrix product.
        """
        batch_size = len(images)
        grid_size = images.shape[1] // self.patch_size
        covered_size = grid_size * self.patch_size
        patches = images[:, :covered_size, :covered_size].reshape(
            batch_size, grid_size, self.patch_size, grid_size, self.patch_size, 3
        )
        # Flatten each patch with its channels first, like a PyTorch convolution kernel.
        patches = patches.transpose(0, 1, 3, 5, 2, 4).reshape(batch_size, grid_size**2, -1)
        return MixedPrecisionDense(self.config.hidden_size, use_bias, name="patch_proj")(patches)

    def add_position_embeddings(
        self, x: Float[Array, "batch tokens hidden"]
    ) -> Float[Array, "batch tokens hidden"]:
        """Returns `x` plus a learned embedding of each token's position."""
        return x + nn.Embed(x.shape[1], x.shape[2], name="position_embed").embedding


class ClipImageTower(VisionTransformer):
    """CLIP's image tower, whose embedding is a projection of the class token."""

    @nn.compact
    def __call__(self, images: ImageBatch) -> ImageEmbeddings:
        """Returns the embeddings of `images`."""
        x = self.embed_patches(images, use_bias=False)
        class_token = self.param("class_token", nn.initializers.zeros, x.shape[2:])
        x = jnp.concatenate([jnp.broadcast_to(class_token, x[:, :1].shape), x], axis=1)
        x = self.add_position_embeddings(x)
        x = self.config.create_layer_norm("first_norm")(x)
        x = TransformerEncoder(self.config, name="layers")(x)
        x = self.config.create_layer_norm("norm")(x[:, 0])
        return MixedPrecisionDense(self.output_width, use_bias=False, name="head")(x)


class SiglipImageTower(VisionTransformer):
    """SigLIP's image tower, whose embedding is pooled from the patches by `AttentionPool`."""

    @nn.compact
    def __call__(self, images: ImageBatch) -> ImageEmbeddings:
        """Returns the embeddings of `images`."""
        x = self.embed_patches(images, use_bias=True)
        x = self.add_position_embeddings(x)
        x = TransformerEncoder(self.config, name="layers")(x)
        x = self.config.create_layer_norm("norm")(x)
        return AttentionPool(self.config, name="head")(x)


class AttentionPool(nn.Module):
    """Multi-head attention pooling: one learned query attends to the tokens, and an MLP follows.

    Attributes:
        config: The transformer's dimensions.
    """

    config: TransformerConfig

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens hidden"]) -> ImageEmbeddings:
        """Returns one vector for each sequence of `x`."""
        width = self.config.hidden_size
        probe = self.param("probe", nn.initializers.zeros, (1, 1, width))
        # PyTorch's `MultiheadAttention` concatenates the query, key and value projections.
        input_projection = MixedPrecisionDense(3 * width, name="in_proj")
        query = input_projection(probe)[..., :width].repeat(len(x), axis=0)
        _, key, value = jnp.split(input_projection(x), 3, axis=-1)
        x = compute_multi_head_attention(query, key, value, self.config.num_attention_heads)
        x = MixedPrecisionDense(width, name="out_proj")(x)
        normalized = self.config.create_layer_norm("layernorm")(x)
        x += MlpBlock(self.config, name="mlp")(normalized)
        return x[:, 0]


class ConvolutionalTower(nn.Module):
    """The base class of VGG-16 and C3D. Each layer's width is read from the loaded parameters."""

    def apply_convolutions(self, x: Array, layer_names: Iterable[str]) -> Array:
        """Returns `x` after a convolution of kernel size 3 and a ReLU for each of `layer_names`."""
        # On a CPU, a convolution is no faster in bfloat16.
        dtype = jnp.float32 if is_cpu_platform() else get_compute_dtype()
        kernel_size = (3,) * (x.ndim - 2)
        for name in layer_names:
            x = nn.relu(
                nn.Conv(self._get_layer_width(name), kernel_size, dtype=dtype, name=name)(x)
            )
        return x

    def compute_fc7_features(self, x: Array) -> ImageEmbeddings:
        """Returns the activations of the fully connected layer fc7 for the feature maps `x`."""
        x = jnp.moveaxis(x, -1, 1).reshape(len(x), -1)  # PyTorch flattens with channels first.
        for name in ("fc6", "fc7"):
            x = nn.relu(MixedPrecisionDense(self._get_layer_width(name), name=name)(x))
        return x

    def _get_layer_width(self, name: str) -> int:
        """Returns the size of a layer's bias. Flax reports a missing layer when it is applied."""
        layer_params = self.variables.get("params", {}).get(name, {})
        return len(layer_params["bias"]) if "bias" in layer_params else 1


class Vgg16Tower(ConvolutionalTower):
    """VGG-16 up to fc7, from timm or torchvision. Zeng et al. use VGG for appearance."""

    PARAM_NAME_MAP: ClassVar[dict[str, str]] = {
        r"features\.(\d+)": r"conv\1",
        r"pre_logits\.fc1|classifier\.0": "fc6",
        r"pre_logits\.fc2|classifier\.3": "fc7",
    }

    @nn.compact
    def __call__(self, images: ImageBatch) -> ImageEmbeddings:
        """Returns the fc7 features of `images`."""
        x = images
        for layer_indices in VGG16_STAGES:
            x = self.apply_convolutions(x, [f"conv{index}" for index in layer_indices])
            x = nn.max_pool(x, (2, 2), strides=(2, 2))
        return self.compute_fc7_features(x)


class C3dTower(ConvolutionalTower):
    """C3D up to fc7, on clips of 16 frames. Zeng et al. use C3D for local motion."""

    PARAM_NAME_MAP: ClassVar[dict[str, str]] = {r"(?:module\.)?(conv\d[ab]?|fc[67])": r"\1"}

    @nn.compact
    def __call__(self, clips: Float[Array, "batch 16 112 112 3"]) -> ImageEmbeddings:
        """Returns the fc7 features of `clips`."""
        x = self.apply_convolutions(clips, ("conv1",))
        x = nn.max_pool(x, (1, 2, 2), strides=(1, 2, 2))
        for layer_names in C3D_MIDDLE_STAGES:
            x = self.apply_convolutions(x, layer_names)
            x = nn.max_pool(x, (2, 2, 2), strides=(2, 2, 2))
        x = self.apply_convolutions(x, ("conv5a", "conv5b"))
        x = nn.max_pool(x, (2, 2, 2), strides=(2, 2, 2), padding=((0, 0), (1, 1), (1, 1)))
        return self.compute_fc7_features(x)
