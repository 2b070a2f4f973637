"""The hyperparameters of every built-in moment model, loss and method, with their defaults.

Each default is written only here. `configs/moments.py`, the Flax modules and the functions all read
it from these classes, so `Span(vocabulary)` builds the model of `--config=moments`. The attribute
names are config fields, and are stored in `run.json`. This module does not import JAX.
"""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpanHyperparameters:
    """The fields of `config.model` for `span`.

    Attributes:
        members: The number of independently initialized networks in the ensemble.
        width: The hidden size of each member.
        dropout: The dropout rate of the hidden states.
        input_dropout: The fraction of a video's feature channels that is dropped.
        text_dropout: The dropout rate of the sentence embedding.
        modulation: The strength of the query's affine modulation of a clip, which is
            `clip * (1 + modulation * gate) + modulation * bias`. At 0 it is `clip * gate + bias`.
        saliency: Whether the model also predicts a saliency score for each clip.
        reconstruction: The weight of the loss for reconstructing the query from its moment's clips.
        relative: Whether the video's mean clip is subtracted from each clip.
        cosine: Whether the cosine between the query and an aligned stream is an input feature.
    """

    members: int = 8
    width: int = 32
    dropout: float = 0.15
    input_dropout: float = 0.65
    text_dropout: float = 0.5
    modulation: float = 0.4
    saliency: bool = True
    reconstruction: float = 3.0
    relative: bool = False
    cosine: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class SimBaseHyperparameters:
    """The fields of `config.model` for `simbase`.

    Attributes:
        fusion_width: The size of the clip and query projections that are multiplied together.
        width: The hidden size of the pyramid.
        levels: The number of pyramid levels. Each has half as many cells as the previous one.
        unit_clips: Whether clips are L2-normalized, as in the authors' code, instead of
            standardized.
    """

    fusion_width: int = 768
    width: int = 128
    levels: int = 6
    unit_clips: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class DetrHyperparameters:
    """The fields of `config.model` for `detr`.

    Attributes:
        width: The hidden size. It must be a multiple of `heads`.
        heads: The number of attention heads.
        fusion_layers: The number of layers in which clips attend to the query's tokens.
        encoder_layers: The number of layers in which clips attend to one another.
        decoder_layers: The number of layers that refine the predicted spans.
        queries: The number of learned span queries, and so of predicted spans.
        dropout: The dropout rate of the residual branches.
        input_dropout: The fraction of a video's feature channels that is dropped.
        text_dropout: The fraction of the token embeddings' channels that is dropped.
        relative: Whether the video's mean clip is subtracted from each clip.
    """

    width: int = 64
    heads: int = 4
    fusion_layers: int = 1
    encoder_layers: int = 1
    decoder_layers: int = 2
    queries: int = 10
    dropout: float = 0.1
    input_dropout: float = 0.5
    text_dropout: float = 0.3
    relative: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class MomentDetrHyperparameters:
    """The fields of `config.model` for `moment_detr`.

    Attributes:
        width: The hidden size. It must be a multiple of `heads`.
        heads: The number of attention heads.
        feed_forward_width: The hidden size of each layer's feed-forward block.
        encoder_layers: The number of self-attention layers in the encoder.
        decoder_layers: The number of layers in which the span queries attend to the encoder.
        queries: The number of learned span queries, and so of predicted spans.
        dropout: The dropout rate in the transformer layers.
        input_dropout: The fraction of a video's feature channels that is dropped.
        text_dropout: The fraction of the token embeddings' channels that is dropped.
        projection_dropout: The dropout rate between the two layers of each input projection.
        relative: Whether the video's mean clip is subtracted from each clip.
    """

    width: int = 256
    heads: int = 8
    feed_forward_width: int = 1024
    encoder_layers: int = 2
    decoder_layers: int = 2
    queries: int = 10
    dropout: float = 0.1
    input_dropout: float = 0.6
    text_dropout: float = 0.5
    projection_dropout: float = 0.0
    relative: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class QdDetrHyperparameters(MomentDetrHyperparameters):
    """The fields of `config.model` for `qd_detr`, in addition to those of `moment_detr`.

    Attributes:
        fusion_layers: The number of layers in which clips attend to the query's tokens.
    """

    fusion_layers: int = 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tan2dHyperparameters:
    """The fields of `config.model` for `tan2d`.

    Attributes:
        fusion_width: The size of the moment and query projections that are multiplied together.
        width: The number of channels of the convolutions.
        layers: The number of convolutions.
        kernel_size: The number of cells, which must be odd, that a convolution covers along
            each axis of the map.
        stride: The number of clips that are averaged into one segment of the map.
        input_dropout: The fraction of a video's feature channels that is dropped.
        text_dropout: The dropout rate of the sentence embedding.
        relative: Whether the video's mean clip is subtracted from each clip.
    """

    fusion_width: int = 64
    width: int = 32
    layers: int = 3
    kernel_size: int = 3
    stride: int = 2
    input_dropout: float = 0.65
    text_dropout: float = 0.5
    relative: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class VslNetHyperparameters:
    """The fields of `config.model` for `vslnet`.

    Attributes:
        width: The hidden size. It must be a multiple of `heads`.
        heads: The number of self-attention heads.
        layers: The number of convolutions in the encoder.
        kernel_size: The number of clips or tokens that a convolution covers.
        dropout: The dropout rate of the encoder's residual branches.
        input_dropout: The fraction of a video's feature channels that is dropped.
        text_dropout: The fraction of the token embeddings' channels that is dropped.
        highlight_weight: The weight of a span's mean log highlighting probability in its logit. The
            paper's decoding corresponds to 0.
        relative: Whether the video's mean clip is subtracted from each clip.
    """

    width: int = 32
    heads: int = 4
    layers: int = 2
    kernel_size: int = 7
    dropout: float = 0.2
    input_dropout: float = 0.8
    text_dropout: float = 0.5
    highlight_weight: float = 1.0
    relative: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchHyperparameters:
    """The fields of `config.model` for the training-free `search`.

    Attributes:
        similarity: The weight of the query similarity in a frame's log odds, per second.
        motion: The weight of the standardized motion score in a frame's log odds, per second.
        peak: The weight of the term that favors spans which contain the most similar frames.
        typical: The median of the log-normal prior on a moment's length, in seconds. The standard
            deviation of the log length is 1.
    """

    similarity: float = 1.5
    motion: float = 0.5
    peak: float = 0.8
    typical: float = 10.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class SoftmaxLossHyperparameters:
    """The fields of `config.loss` for `softmax`.

    Attributes:
        sharpness: The inverse temperature of the target distribution, `softmax(sharpness * IoU)`.
        regression: The weight of the L1 loss on regressed boundaries.
        saliency: The weight of the saliency loss.
    """

    sharpness: float = 10.0
    regression: float = 1.0
    saliency: float = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class IouLossHyperparameters:
    """The fields of `config.loss` for `iou`.

    Attributes:
        regression: The weight of the L1 loss on regressed boundaries.
        saliency: The weight of the saliency loss.
    """

    regression: float = 1.0
    saliency: float = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaledIouLossHyperparameters:
    """The fields of `config.loss` for `scaled_iou`.

    Attributes:
        min_iou: The IoU up to which a candidate's target is 0.
        max_iou: The IoU from which a candidate's target is 1. The target is linear in between.
        regression: The weight of the L1 loss on regressed boundaries.
        saliency: The weight of the saliency loss.
    """

    min_iou: float = 0.5
    max_iou: float = 1.0
    regression: float = 1.0
    saliency: float = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class BoundaryLossHyperparameters:
    """The fields of `config.loss` for `boundary`.

    Attributes:
        extension: The fraction of a window's length that the saliency target adds at each end.
        saliency: The weight of the saliency loss, which trains VSLNet's highlighting.
    """

    extension: float = 0.1
    saliency: float = 5.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class MatchingLossHyperparameters:
    """The fields of `config.loss` for `matching`.

    Attributes:
        l1: The weight of the L1 loss on a matched span's center and length.
        giou: The weight of a matched span's generalized IoU loss.
        score: The weight of the binary cross-entropy between matched and unmatched spans.
        background: The relative weight of an unmatched span in that cross-entropy.
        ranking: The weight of the softmax loss over the final spans.
        saliency: The weight of the saliency loss.
    """

    l1: float = 10.0
    giou: float = 1.0
    score: float = 1.0
    background: float = 1.0
    ranking: float = 1.0
    saliency: float = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class HingeMatchingLossHyperparameters:
    """The fields of `config.loss` for `hinge_matching`, the loss of Moment-DETR.

    The paper's values are the defaults, except for `score=4`, `background=0.1` and `ranking=0`.

    Attributes:
        l1: The weight of the L1 loss on a matched span's center and length.
        giou: The weight of a matched span's generalized IoU loss.
        score: The weight of the binary cross-entropy between matched and unmatched spans.
        background: The relative weight of an unmatched span in that cross-entropy.
        ranking: The weight of the softmax loss over the final spans.
        saliency: The weight of the hinge loss on pairs of clips.
        margin: The margin of that hinge loss.
    """

    l1: float = 10.0
    giou: float = 1.0
    score: float = 1.0
    background: float = 1.0
    ranking: float = 2.0
    saliency: float = 1.0
    margin: float = 0.2


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContrastiveMatchingLossHyperparameters(HingeMatchingLossHyperparameters):
    """The fields that `contrastive_matching`, the loss of QD-DETR, adds to `hinge_matching`.

    Attributes:
        contrastive: The weight of the rank-aware contrastive loss on the saliency.
        temperature: The softmax temperature of that loss.
        negative: The weight of the loss that lowers the saliency of negative pairs.
    """

    contrastive: float = 1.0
    temperature: float = 0.5
    negative: float = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReCorrectHyperparameters:
    """The fields of `config.method` for `recorrect`. The symbols are Vid-Morp's (section 5.2).

    Attributes:
        clean: Whether the labels with the lowest contrast are dropped (section 4.1.1).
        adjust: Whether boundaries are adjusted on the similarity curve (section 4.1.1).
        correct: Whether training uses memory consensus correction (section 4.1.2).
        ratio: R, the fraction of the labels that cleaning drops.
        contrast: The form of the contrastive score γ. `sums` is the paper's ratio of sums, `means`
            is the ratio of means, and `inside` is the mean inside the window. `auto` selects
            `inside` if the dataset has an aligned stream, and `means` otherwise.
        frames: T, the number of frames on which boundaries are adjusted.
        step: δ, the number of frames by which a boundary moves at a time.
        shrink: α₁, the relative similarity below which a boundary moves inward.
        grow: α₂, the relative similarity above which a boundary moves outward.
        trust: λ, the weight of the loss toward the consensus span.
        warm_up: The fraction of training before predictions enter the memory bank. The paper's
            algorithm corresponds to 0.
    """

    clean: bool = True
    adjust: bool = True
    correct: bool = True
    ratio: float = 0.4
    contrast: str = "auto"
    frames: int = 256
    step: int = 5
    shrink: float = 0.22
    grow: float = 0.92
    trust: float = 0.7
    warm_up: float = 0.6


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeHyperparameters:
    """The fields of `config.decode`, which turn a model's candidates into ranked windows.

    Attributes:
        ranking: How candidates are scored: `expected_iou`, `tempered_iou` or `probability`.
        windows: The maximum number of windows that is returned for a query.
        overlap: The IoU above which non-maximum suppression removes the lower-scoring window.
    """

    ranking: str = "expected_iou"
    windows: int = 10
    overlap: float = 0.5
