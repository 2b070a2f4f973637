"""PyTorch reference implementations of the moment models in `morp_jax.models`.

They follow the conventions of `benchmarks.torch_baselines.qa`, and support one window for each
label. `window` is `[labels, 2]`: a start and an end, in fractions of the video. `compute_loss`
takes the result of `forward` and `window`, and returns the model's default loss as a scalar.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.torch_baselines.layers import (
    FlaxParams,
    TorchEnsembleLayerNorm,
    TorchEnsembleLinear,
    assign_parameter,
    load_layer,
    load_module_dict,
    load_named_layers,
)
from morp_jax.models import span
from morp_jax.models.simbase import OFFSET_SCALE, build_level_anchors


class TorchConvBlock(nn.Sequential):
    """SimBase's block: batch normalization, ReLU and a temporal convolution."""

    def __init__(
        self, input_width: int, output_width: int, kernel_size: int, stride: int = 1
    ) -> None:
        conv = nn.Conv1d(input_width, output_width, kernel_size, stride, kernel_size // 2)
        super().__init__(nn.BatchNorm1d(input_width), nn.ReLU(), conv)

    def load_flax_params(self, params: FlaxParams) -> None:
        load_layer(self[0], params["norm"])
        load_layer(self[2], params["conv"])


class TorchSimBase(nn.Module):
    """`simbase`: a convolutional pyramid that scores and regresses 5 anchors at each position."""

    def __init__(
        self,
        feature_width: int,
        text_width: int,
        fusion_width: int,
        width: int,
        levels: int,
        clip_count: int = 128,
        **_: bool,
    ) -> None:
        super().__init__()

        def create_head(output_width: int) -> nn.Module:
            hidden_block = TorchConvBlock(width, width, 3)
            return nn.Sequential(hidden_block, TorchConvBlock(width, output_width, 3))

        self.conv = nn.Conv1d(feature_width, fusion_width, 3, padding=1)
        self.linear = nn.Linear(fusion_width, fusion_width)
        self.text = nn.Linear(text_width, fusion_width)
        self.fuse = nn.Conv1d(fusion_width, width, 5, padding=2)
        self.stem = TorchConvBlock(width, width, 5)
        self.levels = nn.ModuleList(TorchConvBlock(width, width, 3, 2) for _ in range(levels))
        self.score_heads = nn.ModuleList(create_head(5) for _ in range(levels))
        self.offset_heads = nn.ModuleList(create_head(10) for _ in range(levels))
        anchors = [build_level_anchors(clip_count >> (level + 2)) for level in range(levels)]
        centers, lengths = torch.tensor(np.concatenate(anchors).T, dtype=torch.float32)
        self.register_buffer("anchor_centers", centers)
        self.register_buffer("anchor_lengths", lengths)

    def forward(self, clips: Tensor, sentence: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the anchors, their logits and their regressed spans."""
        video = self.linear(self.conv(clips.mT).mT)
        x = self.fuse((video * self.text(sentence)[:, None]).mT)
        x = functional.max_pool1d(self.stem(x), 2)
        logits = []
        offsets = []
        for level, score_head, offset_head in zip(self.levels, self.score_heads, self.offset_heads):
            x = level(x)
            logits.append(score_head(x).mT.flatten(1))
            offsets.append(offset_head(x).mT.reshape(len(x), -1, 2))
        shift, log_scale = (OFFSET_SCALE * torch.cat(offsets, 1).float().tanh()).unbind(-1)
        regressed_spans = _convert_to_spans(
            self.anchor_centers + self.anchor_lengths * shift, self.anchor_lengths * log_scale.exp()
        )
        anchors = _convert_to_spans(self.anchor_centers, self.anchor_lengths)
        return anchors, torch.cat(logits, 1).float(), regressed_spans

    def compute_loss(self, outputs: tuple[Tensor, Tensor, Tensor], window: Tensor) -> Tensor:
        anchors, logits, regressed_spans = outputs
        is_positive = _compute_iou(anchors, window[:, None]) > 0.5
        l1_errors = (regressed_spans - window[:, None]).abs().sum(-1)
        regression_losses = (l1_errors * is_positive).sum(1) / is_positive.sum(1).clamp(min=1)
        return _compute_span_loss(logits, anchors, window) + regression_losses.mean()

    def load_flax_params(self, params: FlaxParams) -> None:
        for name in ("conv", "linear"):
            layer_params = {key: params["video"][f"{name}_{key}"] for key in ("kernel", "bias")}
            load_layer(getattr(self, name), layer_params)
        load_named_layers(self, params, "text", "fuse")
        self.stem.load_flax_params(params["stem"])
        for index, level in enumerate(self.levels):
            level.load_flax_params(params[f"level{index}"])
            for prefix, heads in (("score", self.score_heads), ("offset", self.offset_heads)):
                hidden_block, output_block = heads[index]
                hidden_block.load_flax_params(params[f"{prefix}{index}"]["hidden"])
                output_block.load_flax_params(params[f"{prefix}{index}"]["output"])


class TorchSpan(nn.Module):
    """`span`: an ensemble of dilated convolutional networks that score every candidate span."""

    def __init__(
        self,
        feature_width: int,
        text_width: int,
        members: int,
        width: int,
        dropout: float,
        input_dropout: float,
        text_dropout: float,
        modulation: float,
        reconstruction: float,
        clip_count: int = 32,
        **_: bool,
    ) -> None:
        super().__init__()
        self.member_count = members
        self.block_count = clip_count.bit_length() - 3
        self.dropout_rate = dropout
        self.input_dropout_rate = input_dropout
        self.text_dropout_rate = text_dropout
        self.modulation = modulation
        self.reconstruction_weight = reconstruction
        layer_shapes = {
            "video": (feature_width, width),
            "text": (text_width, 2 * width),
            "cues": (span.COSINE_BASIS_SIZE + 5, width),
            **{f"conv{index}": (3 * width, width) for index in range(self.block_count)},
            "evidence": (width, 4),
            "length": (width, span.COSINE_BASIS_SIZE + 2),
            "saliency": (width, 1),
            "reconstruction": (width, text_width),
        }
        self.layers = nn.ModuleDict(
            {name: TorchEnsembleLinear(members, *shape) for name, shape in layer_shapes.items()}
        )
        for index in range(self.block_count + 1):
            self.layers[f"LayerNorm_{index}"] = TorchEnsembleLayerNorm(members, width)
        spans = span.build_candidate_spans(clip_count) / clip_count
        log_lengths = np.log(np.diff(spans)[:, 0])
        buffers = {
            "spans": spans,
            "log_lengths": log_lengths,
            "readout": span.build_readout_matrix(clip_count),
            "position_basis": span.compute_cosine_basis((np.arange(clip_count) + 0.5) / clip_count),
            "length_basis": span.compute_cosine_basis(log_lengths / np.log(clip_count + 1)).T,
        }
        for name, value in buffers.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32))

    def forward(self, clips: Tensor, sentence: Tensor, seconds: Tensor, window: Tensor) -> Any:
        """Returns the spans, their logits, the saliency logits and the reconstruction loss."""
        layers = self.layers
        auxiliary_features = self._add_member_axis(self._compute_auxiliary_features(clips, seconds))
        video = _drop_channels(self._add_member_axis(clips), self.input_dropout_rate, self.training)
        video = layers["video"](video)
        text = self._add_member_axis(sentence)
        text = layers["text"](functional.dropout(text, self.text_dropout_rate, self.training))
        gate, bias = (self.modulation * text[:, :, None]).chunk(2, -1)
        x = self._apply_blocks(video * (1 + gate) + layers["cues"](auxiliary_features) + bias)

        length_prior = layers["length"](x.mean(2))
        log_video_duration = (seconds.clamp(min=1) / span.TYPICAL_MOMENT_SECONDS).log()
        log_durations = log_video_duration[:, None] + self.log_lengths
        logits = (
            layers["evidence"](x).flatten(2) @ self.readout
            + length_prior[..., 2:] @ self.length_basis
            + length_prior[..., :1] * log_durations
            + length_prior[..., 1:2] * log_durations**2
        )

        coverage = _compute_clip_coverage(window, x.shape[2])
        pooling_weights = coverage / (coverage.sum(1, keepdim=True) + 1e-6)
        reconstructed = layers["reconstruction"]((pooling_weights[:, None] @ video)[:, :, 0])
        cosine_distance = 1 - functional.cosine_similarity(reconstructed, sentence, -1)
        saliency = layers["saliency"](x)[..., 0].float()
        return self.spans, logits.float(), saliency, self.reconstruction_weight * cosine_distance

    def _add_member_axis(self, x: Tensor) -> Tensor:
        """Broadcasts `x` along a new leading axis of ensemble members."""
        return x.expand(self.member_count, *x.shape)

    def _apply_blocks(self, x: Tensor) -> Tensor:
        """Applies the residual convolutions of kernel size 3, and the final normalization."""
        for index in range(self.block_count):
            dilation = 2**index
            y = self.layers[f"LayerNorm_{index}"](x).relu()
            y = _drop_channels(y, self.dropout_rate, self.training)
            padded = functional.pad(y, (0, 0, dilation, dilation))
            neighborhood = [padded[:, :, : -2 * dilation], y, padded[:, :, 2 * dilation :]]
            x = x + self.layers[f"conv{index}"](torch.cat(neighborhood, -1))
        x = self.layers[f"LayerNorm_{self.block_count}"](x).relu()
        return functional.dropout(x, self.dropout_rate, self.training)

    def _compute_auxiliary_features(self, clips: Tensor, seconds: Tensor) -> Tensor:
        """Returns each clip's position, the video's duration, and four log feature distances."""
        previous_clips = torch.cat([clips[:, 1:2], clips[:, :-1]], 1)
        references = (previous_clips, clips.mean(1, keepdim=True), clips[:, :1], clips[:, -1:])
        distances = [(clips - reference).square().mean(-1) for reference in references]
        log_distances = (torch.stack(distances, -1) + 0.02).log()
        log_duration = (seconds.clamp(min=1) / span.TYPICAL_VIDEO_SECONDS).log()[:, None, None]
        centered_distances = log_distances - log_distances.mean(1, keepdim=True)
        features = (self.position_basis, 2 * log_duration, 2 * centered_distances)
        return torch.cat([feature.expand(*clips.shape[:2], -1) for feature in features], -1)

    def compute_loss(self, outputs: Any, window: Tensor) -> Tensor:
        spans, logits, saliency, reconstruction_losses = outputs
        span_loss = _compute_span_loss(logits, spans, window)
        return span_loss + _compute_saliency_loss(saliency, window) + reconstruction_losses.mean()

    def load_flax_params(self, params: FlaxParams) -> None:
        load_module_dict(self.layers, params["members"])


class TorchAttention(nn.ModuleDict):
    """Multi-head attention whose output has `output_count * width` channels."""

    def __init__(self, width: int, head_count: int, output_count: int = 1) -> None:
        output_widths = {"query": width, "key_value": 2 * width, "output": output_count * width}
        super().__init__({name: nn.Linear(width, size) for name, size in output_widths.items()})
        self.head_count = head_count

    def forward(self, x: Tensor, source: Tensor, bias: Tensor | None = None) -> Tensor:
        """Attends from `x` to `source`, with `bias` added to the attention logits."""
        projections = (self["query"](x), *self["key_value"](source).chunk(2, -1))
        query, key, value = [
            projection.unflatten(-1, (self.head_count, -1)).transpose(1, 2)
            for projection in projections
        ]
        context = functional.scaled_dot_product_attention(query, key, value, bias)
        return self["output"](context.transpose(1, 2).flatten(2))


class TorchTransformerLayer(nn.ModuleDict):
    """A pre-norm transformer layer whose keys are the Flax module names.

    `attention_count` is the number of residual attention blocks: 1 for an encoder layer, and 2
    (self, then cross) for a decoder layer. With 0 it is a fusion layer, whose cross-attention
    predicts a scale and a shift instead.
    """

    def __init__(self, width: int, head_count: int, dropout: float, attention_count: int) -> None:
        super().__init__()
        if attention_count == 0:
            self["Attention_0"] = TorchAttention(width, head_count, output_count=2)
        for index in range(attention_count):
            self[f"Attention_{index}"] = TorchAttention(width, head_count)
        for index in range(attention_count + 1):
            self[f"LayerNorm_{index}"] = nn.LayerNorm(width, 1e-6)
        self["Dense_0"] = nn.Linear(width, 2 * width)
        self["Dense_1"] = nn.Linear(2 * width, width)
        self.dropout = nn.Dropout(dropout)
        self.attention_count = attention_count

    def forward(
        self, x: Tensor, source: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """Returns the updated `x`. `source` and `bias` are the inputs of the cross-attention."""
        if self.attention_count == 0:
            scale, shift = self["Attention_0"](x, source).chunk(2, -1)
            x = x * scale + shift
        if self.attention_count >= 1:
            normalized = self["LayerNorm_0"](x)
            x = x + self.dropout(self["Attention_0"](normalized, normalized))
        if self.attention_count == 2:
            x = x + self.dropout(self["Attention_1"](self["LayerNorm_1"](x), source, bias))
        hidden = self["Dense_0"](self[f"LayerNorm_{self.attention_count}"](x)).relu()
        return x + self.dropout(self["Dense_1"](hidden))


class TorchDetr(nn.Module):
    """`detr`: a transformer whose decoder layers refine a fixed number of learned spans."""

    def __init__(
        self,
        feature_width: int,
        text_width: int,
        width: int,
        heads: int,
        fusion_layers: int,
        encoder_layers: int,
        decoder_layers: int,
        queries: int,
        dropout: float,
        input_dropout: float,
        text_dropout: float,
        **_: bool,
    ) -> None:
        super().__init__()
        self.width = width
        self.input_dropout_rate = input_dropout
        self.text_dropout_rate = text_dropout
        self.depths = {
            "fusion": fusion_layers,
            "encoder": encoder_layers,
            "decoder": decoder_layers,
        }
        self.boxes = nn.Parameter(torch.zeros(queries, 2))  # Logits of the center and the length.
        shapes = {
            "video": (feature_width, width),
            "text": (text_width, width),
            "saliency": (width, 1),
        }
        for prefix, output_width in (("place", width), ("hidden", width), ("head", 3)):
            shapes |= {f"{prefix}{index}": (width, output_width) for index in range(decoder_layers)}
        self.layers = nn.ModuleDict({name: nn.Linear(*shape) for name, shape in shapes.items()})
        for prefix, attention_count in (("fusion", 0), ("encoder", 1), ("decoder", 2)):
            for index in range(self.depths[prefix]):
                layer = TorchTransformerLayer(width, heads, dropout, attention_count)
                self.layers[f"{prefix}{index}"] = layer
        for index in range(3 + decoder_layers):
            self.layers[f"LayerNorm_{index}"] = nn.LayerNorm(width, 1e-6)

    def forward(self, clips: Tensor, tokens: Tensor) -> Any:
        """Returns (logits, spans, saliency) of each decoder layer, and of the last separately."""
        layers = self.layers
        clip_count = clips.shape[1]
        clip_centers = (torch.arange(clip_count, device=clips.device) + 0.5) / clip_count
        video = self._encode_video(clips, tokens, clip_centers)
        saliency = layers["saliency"](video)[..., 0].float()

        boxes = self.boxes.expand(len(clips), -1, -1)
        x = 0
        predictions = []
        for index in range(self.depths["decoder"]):
            centers, lengths = boxes.sigmoid().unbind(-1)
            x = x + layers[f"place{index}"](self._embed_times(_convert_to_spans(centers, lengths)))
            distances = (clip_centers - centers[..., None]) / (lengths[..., None] + 1 / clip_count)
            gaussian_bias = -2 * distances.detach()[:, None] ** 2
            x = layers[f"decoder{index}"](x, video, gaussian_bias)
            hidden = layers[f"hidden{index}"](layers[f"LayerNorm_{3 + index}"](x)).relu()
            head_outputs = layers[f"head{index}"](hidden)
            boxes = boxes + head_outputs[..., :2]
            spans = _convert_to_spans(*boxes.sigmoid().unbind(-1))
            predictions.append((head_outputs[..., 2].float(), spans, saliency))
        return {"layers": predictions, "prediction": predictions[-1]}

    def _encode_video(self, clips: Tensor, tokens: Tensor, clip_centers: Tensor) -> Tensor:
        """Returns the clips after the fusion and encoder layers, `[labels, clips, width]`."""
        layers = self.layers
        clips = _drop_channels(clips, self.input_dropout_rate, self.training)
        tokens = _drop_channels(tokens, self.text_dropout_rate, self.training)
        video = layers["LayerNorm_0"](layers["video"](clips))
        words = layers["LayerNorm_1"](layers["text"](tokens))
        for index in range(self.depths["fusion"]):
            video = layers[f"fusion{index}"](video, words)
        video = video + self._embed_times(clip_centers[:, None])
        for index in range(self.depths["encoder"]):
            video = layers[f"encoder{index}"](video)
        return layers["LayerNorm_2"](video)

    def _embed_times(self, times: Tensor) -> Tensor:
        """Returns a sinusoidal embedding of the last axis of `times`, with `width` channels."""
        frequency_count = self.width // (2 * times.shape[-1])
        frequencies = torch.logspace(0, 4, frequency_count, 2, device=times.device)
        angles = times[..., None] * np.pi * frequencies
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(-3)

    def compute_loss(self, outputs: Any, window: Tensor) -> Tensor:
        logits, spans, _ = (torch.stack(values) for values in zip(*outputs["layers"]))
        start, end = spans.unbind(-1)
        target_start, target_end = window[:, None].unbind(-1)
        center_error = (target_start + target_end - start - end).abs() / 2
        length_error = (target_end - target_start - end + start).abs()
        l1_error = (center_error + length_error) / 2
        gap = (torch.maximum(start, target_start) - torch.minimum(end, target_end)).clamp(min=0)
        hull = (torch.maximum(end, target_end) - torch.minimum(start, target_start)).clamp(min=1e-6)
        span_errors = 10 * l1_error + 1 - _compute_iou(spans, window[:, None]) + gap / hull

        # With one window, Hungarian matching reduces to the span with the lowest cost.
        matched_indices = (span_errors - logits.sigmoid()).argmin(-1, keepdim=True)
        is_matched = torch.zeros_like(logits).scatter(-1, matched_indices, 1)
        regression_loss = span_errors.gather(-1, matched_indices).mean()
        score_loss = functional.binary_cross_entropy_with_logits(logits, is_matched)
        ranking_loss = _compute_span_loss(logits[-1], spans[-1].detach().clamp(0, 1), window)
        saliency_loss = _compute_saliency_loss(outputs["prediction"][2], window)
        return regression_loss + score_loss + ranking_loss + saliency_loss

    def load_flax_params(self, params: FlaxParams) -> None:
        layer_params = dict(params)
        assign_parameter(self.boxes, layer_params.pop("boxes"))
        load_module_dict(self.layers, layer_params)


def _convert_to_spans(centers: Tensor, lengths: Tensor) -> Tensor:
    """Returns (start, end) on a new last axis."""
    return torch.stack([centers - lengths / 2, centers + lengths / 2], -1)


def _compute_iou(spans: Tensor, other_spans: Tensor) -> Tensor:
    """Returns the temporal IoU of two broadcastable `[..., 2]` tensors."""
    minima = torch.minimum(spans, other_spans)
    maxima = torch.maximum(spans, other_spans)
    return (minima[..., 1] - maxima[..., 0]).clamp(min=0) / (maxima[..., 1] - minima[..., 0])


def _compute_span_loss(logits: Tensor, spans: Tensor, window: Tensor) -> Tensor:
    """Returns the mean cross-entropy of `logits` against softmax(10 · IoU(`spans`, `window`))."""
    target_probabilities = (10 * _compute_iou(spans, window[:, None])).softmax(-1)
    return -(target_probabilities * logits.log_softmax(-1)).sum(-1).mean()


def _drop_channels(x: Tensor, rate: float, training: bool) -> Tensor:
    """Applies dropout with one mask for all time steps of `x`, `[..., time, channels]`."""
    if not training:
        return x
    return x * functional.dropout(torch.ones_like(x[..., :1, :]), rate)


def _compute_clip_coverage(window: Tensor, clip_count: int) -> Tensor:
    """Returns the fraction of each clip that lies inside `window`, `[labels, clip_count]`."""
    clip_indices = torch.arange(clip_count, device=window.device)
    boundaries = (window[..., None] * clip_count - clip_indices).clamp(0, 1)
    return boundaries[:, 1] - boundaries[:, 0]


def _compute_saliency_loss(logits: Tensor, window: Tensor) -> Tensor:
    """Returns the binary cross-entropy of the clips' `logits` against their coverage."""
    targets = _compute_clip_coverage(window, logits.shape[-1]).expand_as(logits)
    return functional.binary_cross_entropy_with_logits(logits, targets)
