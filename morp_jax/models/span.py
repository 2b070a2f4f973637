"""`span`, vidsift's default moment model: a small ensemble that scores a fixed grid of spans.

This model is vidsift's own. With clip features v_c for C clips and a sentence embedding q, each
member computes

    x_c = (W v_c) * (1 + m gate(q)) + m bias(q) + auxiliary features of clip c

where m is `modulation`. Residual convolutions with dilations 1, 2, 4, ... then mix the clips, and a
linear layer gives four numbers for each: start_c, end_c, mean_c and sum_c. The logit of the span
that covers the clips a <= c < b is

    start_a + end_(b-1) + mean(mean_c) + (4 / C) sum(sum_c) + length prior(b - a)

The members' softmax probabilities are averaged for prediction.
"""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from core_jax.batch import Batch
from core_jax.data.preprocessing import UnscaledFeatures, compute_relative_clips
from core_jax.kernels.normalization import normalize_l2
from core_jax.layers import Dropout, Sentence, make_ensemble
from core_jax.mesh import shardable
from core_jax.products import Dense
from morp_jax.candidates import Candidates
from morp_jax.defaults import SpanHyperparameters
from morp_jax.highlights.loss import compute_saliency_targets, has_saliency_targets
from morp_jax.spans import build_span_grid

# Spans of up to this many clips start at every clip. Longer spans lie on coarser grids.
MAX_DENSE_SPAN_CLIPS = 16
# The number of cosine basis functions that encode a position or a length.
COSINE_BASIS_SIZE = 6
# These two only center the logarithms of a video's duration and of a span's length.
TYPICAL_VIDEO_SECONDS = 30.0
TYPICAL_MOMENT_SECONDS = 7.5
# The fractions of the mean training query that are subtracted from a query before its cosine is
# computed. Subtracting it removes the component that all queries have in common.
TEXT_CENTERING_FRACTIONS = (0.0, 0.8)
# The typical deviation of CLIP's cosine from its mean within a video.
TYPICAL_COSINE_DEVIATION = 0.015


@shardable
class Span(nn.Module):
    """An ensemble of `SpanEnsembleMember`. `SpanHyperparameters` documents its hyperparameters.

    Attributes:
        vocabulary: The number of word embeddings, for a dataset without text features.
        unscaled: Gives access to the features before standardization. The trainer sets it.
    """

    vocabulary: int
    members: int = SpanHyperparameters.members
    width: int = SpanHyperparameters.width
    dropout: float = SpanHyperparameters.dropout
    input_dropout: float = SpanHyperparameters.input_dropout
    text_dropout: float = SpanHyperparameters.text_dropout
    modulation: float = SpanHyperparameters.modulation
    saliency: bool = SpanHyperparameters.saliency
    reconstruction: float = SpanHyperparameters.reconstruction
    relative: bool = SpanHyperparameters.relative
    cosine: bool = SpanHyperparameters.cosine
    unscaled: UnscaledFeatures | None = None

    @property
    def hyperparameters(self) -> SpanHyperparameters:
        """This module's hyperparameters, which every member receives."""
        fields = dataclasses.fields(SpanHyperparameters)
        return SpanHyperparameters(**{field.name: getattr(self, field.name) for field in fields})

    @nn.compact
    def __call__(self, batch: Batch, train: bool | None = None) -> Candidates:
        """Returns the span grid with each member's logits for the labels of `batch`.

        Args:
            batch: The labels and their videos.
            train: Whether dropout is active. By default it is if there is a "dropout" RNG.
        """
        ensemble_class = make_ensemble(SpanEnsembleMember, self.members)
        ensemble = ensemble_class(
            self.hyperparameters, self.vocabulary, self.unscaled, name="members"
        )
        logits, saliency_logits, penalty = ensemble(batch, train)
        clip_count = batch.clips.shape[1]
        anchors = jnp.asarray(build_candidate_spans(clip_count) / clip_count)
        return Candidates(anchors, logits, saliency=saliency_logits, penalty=penalty)


class SpanEnsembleMember(nn.Module):
    """One network of `Span`. The module docstring gives its formulas."""

    hyperparameters: SpanHyperparameters
    vocabulary: int
    unscaled: UnscaledFeatures | None

    @nn.compact
    def __call__(
        self, batch: Batch, train: bool | None = None
    ) -> tuple[Array, Array | None, Array | None]:
        """Returns the span logits, saliency logits and reconstruction penalty for `batch`."""
        config = self.hyperparameters
        clip_count = batch.clips.shape[1]
        zeros = nn.initializers.zeros

        # Whole channels are dropped, since adjacent clips have nearly the same value in each.
        clips = compute_relative_clips(batch, self.unscaled) if config.relative else batch.clips
        clips = Dropout(config.input_dropout, broadcast_dims=(1,))(clips, batch.video_id, train)
        video = Dense(config.width, name="video")(clips)[batch.video]

        # Fuse each clip with the query.
        sentence = Sentence(self.vocabulary)(batch)
        text = Dropout(config.text_dropout)(sentence, batch.label_id, train)
        gate, bias = jnp.split(Dense(2 * config.width, name="text")(text)[:, None], 2, axis=-1)
        if config.modulation:
            gate = 1 + config.modulation * gate
            bias = config.modulation * bias
        hidden = video * gate
        hidden += Dense(config.width, name="cues")(compute_auxiliary_features(batch))[batch.video]
        hidden += bias
        if config.cosine and self.unscaled and self.unscaled.aligned:
            cosine_features = compute_cosine_features(self.unscaled, batch)
            hidden += Dense(config.width, name="cosine")(cosine_features)

        # Residual dilated convolutions: 3 layers for 32 clips, and one more for each doubling.
        for layer_index in range(max(clip_count.bit_length() - 3, 1)):
            branch = nn.relu(nn.LayerNorm()(hidden))
            branch = Dropout(config.dropout, broadcast_dims=(1,))(branch, batch.label_id, train)
            branch = concatenate_neighbors(branch, 2**layer_index)
            hidden += Dense(config.width, name=f"conv{layer_index}")(branch)
        hidden = Dropout(config.dropout)(nn.relu(nn.LayerNorm()(hidden)), batch.label_id, train)

        evidence = Dense(4, kernel_init=zeros, name="evidence")(hidden).reshape(len(hidden), -1)
        length_head = Dense(COSINE_BASIS_SIZE + 2, kernel_init=zeros, name="length")
        length_prior = compute_length_prior(
            length_head(hidden.mean(axis=1)), batch.seconds[batch.video], clip_count
        )
        saliency_logits = None
        if config.saliency:
            saliency_logits = Dense(1, kernel_init=zeros, name="saliency")(hidden)[..., 0]
        penalty = None
        if config.reconstruction and has_saliency_targets(batch.target):
            # The penalty lowers the scores on labels that have only ratings, so it is omitted for
            # those. Its weights are still created, so that any run can be fine-tuned on windows.
            error = compute_reconstruction_error(video, sentence, batch.target)
            if "windows" in batch.target:
                penalty = config.reconstruction * error
        span_logits = evidence @ build_readout_matrix(clip_count) + length_prior
        return span_logits, saliency_logits, penalty


def compute_reconstruction_error(
    video: Float[Array, "labels clips width"],
    sentence: Float[Array, "labels text_width"],
    target: dict[str, Array],
) -> Float[Array, " labels"]:
    """Returns 1 - cosine between each query and a linear prediction of it from its moment.

    A window supervises the clip projection with two numbers, and the query with hundreds. This
    function creates a layer, so it must be called inside a compact Flax method.

    Args:
        video: The projected clips.
        sentence: The query embeddings. No gradient flows into them.
        target: The batch's targets, whose windows or ratings weight the clips.
    """
    clip_weights = compute_saliency_targets(target, video.shape[1])
    clip_weights = clip_weights / (clip_weights.sum(axis=1, keepdims=True) + 1e-6)
    moment = jnp.einsum("lc,lcd->ld", clip_weights, video)
    prediction = Dense(sentence.shape[-1], name="reconstruction")(moment)
    products = normalize_l2(prediction) * normalize_l2(jax.lax.stop_gradient(sentence))
    return 1 - products.sum(axis=-1)


def compute_cosine_features(
    unscaled: UnscaledFeatures, batch: Batch
) -> Float[Array, "labels clips 4"]:
    """Returns the deviation of each clip's cosine with the query from the video's mean cosine.

    There are two features for each of `TEXT_CENTERING_FRACTIONS`: the deviation on a fixed scale,
    and the deviation in units of its standard deviation within the video.
    """
    cosines = jnp.stack(
        [unscaled.cosine(batch, fraction) for fraction in TEXT_CENTERING_FRACTIONS], axis=-1
    )
    deviations = cosines - cosines.mean(axis=1, keepdims=True)
    scaled_deviations = deviations / TYPICAL_COSINE_DEVIATION
    z_scores = deviations / (deviations.std(axis=1, keepdims=True) + 1e-3)
    return jnp.dstack([scaled_deviations, z_scores])


def compute_auxiliary_features(batch: Batch) -> Float[Array, "videos clips features"]:
    """Returns the features of each clip in `batch` that do not depend on the query.

    They are the clip's position, the video's log duration, and the log mean squared distance from
    the clip to the previous, mean, first and last clips.
    """
    clips = batch.clips
    video_count, clip_count, _ = clips.shape
    previous_clips = jnp.pad(clips, ((0, 0), (1, 0), (0, 0)), "reflect")[:, :-1]
    references = (previous_clips, clips.mean(axis=1, keepdims=True), clips[:, :1], clips[:, -1:])
    distances = [((clips - reference) ** 2).mean(-1) for reference in references]
    log_distances = jnp.log(jnp.stack(distances, axis=-1) + 0.02)
    log_durations = jnp.log(jnp.maximum(batch.seconds, 1) / TYPICAL_VIDEO_SECONDS)[:, None, None]
    feature_groups = (
        compute_cosine_basis((np.arange(clip_count) + 0.5) / clip_count),
        2 * log_durations,
        2 * (log_distances - log_distances.mean(1, keepdims=True)),
    )
    broadcast_groups = [
        jnp.broadcast_to(group, (video_count, clip_count, group.shape[-1]))
        for group in feature_groups
    ]
    return jnp.concatenate(broadcast_groups, axis=-1)


def concatenate_neighbors(
    hidden: Float[Array, "labels clips width"], dilation: int
) -> Float[Array, "labels clips 3*width"]:
    """Returns each clip of `hidden` concatenated with those `dilation` clips before and after it.

    A linear layer on the result is a dilated convolution with kernel size 3 and zero padding.
    """
    padded = jnp.pad(hidden, ((0, 0), (dilation, dilation), (0, 0)))
    neighbors = [padded[:, : -2 * dilation], hidden, padded[:, 2 * dilation :]]
    return jnp.concatenate(neighbors, axis=-1)


def build_candidate_spans(clip_count: int) -> Int[np.ndarray, "spans 2"]:
    """Returns the candidate spans as (start, end) in clips, O(`clip_count`) of them."""
    return build_span_grid(clip_count, MAX_DENSE_SPAN_CLIPS)


def build_readout_matrix(clip_count: int) -> Float[np.ndarray, "4*clips spans"]:
    """Returns the matrix that maps four numbers for each of `clip_count` clips to span logits.

    A span takes the first number from its first clip and the second from its last clip. It adds the
    mean of the third over its clips, and the sum of the fourth times 4 / `clip_count`.
    """
    starts, ends = build_candidate_spans(clip_count).T
    clip_indices = np.arange(clip_count)[:, None]
    is_inside = (starts <= clip_indices) & (clip_indices < ends)
    weights = [
        clip_indices == starts,
        clip_indices == ends - 1,
        is_inside / (ends - starts),
        is_inside * 4 / clip_count,
    ]
    return np.stack(weights, axis=1).reshape(4 * clip_count, -1).astype(np.float32)


def compute_length_prior(
    coefficients: Float[Array, "labels coefficients"],
    duration_seconds: Float[Array, " labels"],
    clip_count: int,
) -> Float[Array, "labels spans"]:
    """Returns a logit for each candidate span that is a smooth function of its length.

    Args:
        coefficients: The first two define a quadratic in the span's log length in seconds. The
            others weight a cosine basis of its log length as a fraction of the video.
        duration_seconds: The duration of each label's video.
        clip_count: The number of clips in a video.
    """
    log_fractions = np.log(np.diff(build_candidate_spans(clip_count))[:, 0] / clip_count)
    log_durations = jnp.log(jnp.maximum(duration_seconds, 1) / TYPICAL_MOMENT_SECONDS)
    log_seconds = log_durations[:, None] + log_fractions
    basis = compute_cosine_basis(log_fractions / np.log(clip_count + 1))
    return (
        coefficients[:, 2:] @ basis.T
        + coefficients[:, :1] * log_seconds
        + coefficients[:, 1:2] * log_seconds**2
    )


def compute_cosine_basis(values: Float[np.ndarray, " values"]) -> Float[np.ndarray, "values basis"]:
    """Returns cos(π k x) for each x in `values` and k from 1 to `COSINE_BASIS_SIZE`."""
    frequencies = np.arange(1, COSINE_BASIS_SIZE + 1)
    return np.cos(np.pi * values[:, None] * frequencies).astype(np.float32)
