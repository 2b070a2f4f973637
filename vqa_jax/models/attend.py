"""`attend`, vidsift's default QA model: a small ensemble in which the question attends over clips.

This model is vidsift's own. Each member projects the features of clip c, the question and each
option, with a linear layer and a GELU, to x_c, q and o. The formulas omit dropout and biases, and
each W is a separate matrix. Two building blocks are

    time(u, c) = Σ_{k=1..3} (W u)_k cos(π k t_c)
    pool(s) = 0.1 log(mean over c of exp(s_c / 0.1))

`time` lets a text u say where in the video to attend, where t_c is the center of clip c as a
fraction of the video. `pool` is a soft maximum over the clips.

**Open questions.** The question gates the clips, and attends over them:

    g = W q
    e_c = (g ⊙ w) · x_c + time(q, c)
    logits = W [g ⊙ Σ_c softmax(e)_c x_c ; q] + 2 sigmoid(W q) ⊙ pool(p - 0.6 mean(p))

The last term, enabled by `peaks`, is each answer's peak. p_c = W x_c scores every answer in every
clip without the question, and the question only decides how much each peak counts.

**Multiple choice.** 0.6 times the video's mean is first subtracted from the clip features. Then

    e_c(o) = (W o) · x_c / sqrt(width) + time(q, c) + time(o, c)
    logit(o) = pool(e(o)) + mean((W q) ⊙ o)

**Evidence.** softmax(e) is the attention from which `vqa_jax.evidence` derives a window. If the
training labels have evidence, `EvidenceSpanHead` also scores every candidate span.
"""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from core_jax.batch import Batch, BatchOptions
from core_jax.layers import Dropout, Sentence, make_ensemble
from core_jax.mesh import shardable
from core_jax.products import Dense, matmul
from vqa_jax.defaults import AttendHyperparameters
from vqa_jax.evidence import (
    CANDIDATE_SPANS,
    GRID_STEP_COUNT,
    QAOutputs,
    compute_span_logits,
    resample_to_grid,
    with_attention,
)
from vqa_jax.models.clip_attention import ClipMemory
from vqa_jax.models.options import OptionEncoder, masked

TEMPORAL_BASIS_COUNT = 3  # The number of cosines in time(u, c).
POOLING_TEMPERATURE = 0.1  # The temperature of pool(s).
VIDEO_MEAN_FRACTION = 0.6  # The fraction of a video's mean that is subtracted as static background.
# Multiplies the learned bias of each span. Adam changes a parameter by about the learning rate in
# each step, which would be too slow for a logit.
SPAN_BIAS_SCALE = 10


@shardable
class Attend(nn.Module):
    """An ensemble of `AttendMember`. `AttendHyperparameters` documents its hyperparameters.

    Attributes:
        vocabulary: The number of word embeddings, for a dataset without text features.
        answers: The number of answer classes, which is 0 for multiple-choice questions.
        learns_evidence: Whether the model has a span head. The trainer sets it if the training
            labels have evidence.
    """

    vocabulary: int
    answers: int
    members: int = AttendHyperparameters.members
    width: int = AttendHyperparameters.width
    dropout: float = AttendHyperparameters.dropout
    input_dropout: float = AttendHyperparameters.input_dropout
    text_dropout: float = AttendHyperparameters.text_dropout
    peaks: bool = AttendHyperparameters.peaks
    learns_evidence: bool = False

    @property
    def hyperparameters(self) -> AttendHyperparameters:
        """This module's hyperparameters, which every member receives."""
        fields = dataclasses.fields(AttendHyperparameters)
        return AttendHyperparameters(**{field.name: getattr(self, field.name) for field in fields})

    @nn.compact
    def __call__(self, batch: Batch, train: bool | None = None) -> QAOutputs:
        """Returns each member's logits for `batch`, with its attention and its span logits.

        The attention is also sown as `attention`, of shape `[members, labels, texts, clips]`. The
        texts are a question's options or, if it is open, the question alone.

        Args:
            batch: The labels and their videos.
            train: Whether dropout is active. By default it is if there is a "dropout" RNG.
        """
        ensemble = make_ensemble(AttendMember, self.members)(
            self.hyperparameters,
            self.vocabulary,
            self.answers,
            self.learns_evidence,
            name="members",
        )
        logits, attention, span_logits = ensemble(batch, train)
        self.sow("intermediates", "attention", attention)
        return with_attention(logits, attention, batch, span_logits)


class AttendMember(nn.Module):
    """One network of `Attend`, which documents the attributes."""

    # The layers' names, and the order in which `Dropout` layers are created, determine the paths of
    # stored weights and the random streams.
    hyperparameters: AttendHyperparameters
    vocabulary: int
    answers: int
    learns_evidence: bool

    @nn.compact
    def __call__(
        self, batch: Batch, train: bool | None = None
    ) -> tuple[Array, Array, Array | None]:
        """Returns the answer logits, the attention and the span logits, if any, for `batch`."""
        width = self.hyperparameters.width
        text_dropout = self.hyperparameters.text_dropout

        clips = batch.clips
        if batch.options is not None:
            clips = subtract_video_mean(clips, batch.clip_mask[..., None])
        clips = Dropout(self.hyperparameters.input_dropout)(clips, batch.video_id, train)
        clips = nn.gelu(Dense(width, name="video")(clips))  # x
        question = Dropout(text_dropout)(Sentence(self.vocabulary)(batch), batch.label_id, train)
        question = nn.gelu(Dense(width, name="question")(question))  # q

        # `texts` has a row for each attention map: the question, or each of its options.
        if batch.options is None:
            texts = question[:, None]
            logits, attention_logits = self._score_answers(batch, clips, question, train)
        else:
            texts = OptionEncoder(self.vocabulary, name="options")(batch.options)
            texts = Dropout(text_dropout)(texts, batch.label_id, train)
            texts = nn.gelu(Dense(width, name="option")(texts))  # o
            logits, attention_logits = self._score_options(
                batch, batch.options, clips, question, texts, train
            )

        attention = nn.softmax(attention_logits, where=batch.clip_mask[batch.video, None])
        if not self.learns_evidence:
            return logits, attention, None

        # The span head reads the attention logits, which it does not train, and its own scores.
        evidence_scores = self._compute_content_scores("evidence", batch, clips, texts, train)
        evidence_scores += self._compute_time_scores(
            "evidence_when", batch, texts + question[:, None]
        )
        clip_curves = [jax.lax.stop_gradient(attention_logits), evidence_scores]
        grid_curves = jnp.stack([resample_to_grid(curve, batch) for curve in clip_curves], axis=-2)
        return logits, attention, EvidenceSpanHead(name="spans")(grid_curves)

    def _score_answers(
        self,
        batch: Batch,
        clips: Float[Array, "videos clips width"],
        question: Float[Array, "labels width"],
        train: bool | None,
    ) -> tuple[Float[Array, "labels answers"], Float[Array, "labels 1 clips"]]:
        """Returns the logits of an open question's answers, and the attention logits e."""
        width = self.hyperparameters.width
        memory = ClipMemory.from_videos(clips, batch.video)
        gate = Dense(width, name="gate")(question)  # g
        time_scores = self._compute_time_scores("when", batch, question[:, None])
        content_weights = self.param("what", nn.initializers.zeros, (width,))  # w
        content_scores = memory.compute_attention_logits(gate * content_weights)
        attention_logits = content_scores + time_scores[:, 0]
        attention = nn.softmax(attention_logits, where=batch.clip_mask[batch.video])
        attended_clips = memory.compute_weighted_sum(attention)

        gated_clips = Dropout(self.hyperparameters.dropout)(
            attended_clips * gate, batch.label_id, train
        )
        features = jnp.concatenate([gated_clips, question], axis=-1)
        logits = _make_zero_dense(self.answers, "answer")(features)
        if self.hyperparameters.peaks:
            logits += self._compute_peak_logits(batch, clips, question, train)
        return logits, attention_logits[:, None]

    def _compute_peak_logits(
        self,
        batch: Batch,
        clips: Float[Array, "videos clips width"],
        question: Float[Array, "labels width"],
        train: bool | None,
    ) -> Float[Array, "labels answers"]:
        """Returns 2 sigmoid(W q) ⊙ pool(p - 0.6 mean(p)). Peaks are computed once for a video."""
        clips = Dropout(self.hyperparameters.dropout, broadcast_dims=(1,))(
            clips, batch.video_id, train
        )
        clip_scores = _make_zero_dense(self.answers, "peak")(clips)  # p
        valid_mask = batch.clip_mask[..., None]
        peak_weights = 2 * nn.sigmoid(_make_zero_dense(self.answers, "counts")(question))
        peaks = log_mean_exp_pool(subtract_video_mean(clip_scores, valid_mask), valid_mask, axis=1)
        return peak_weights * peaks[batch.video]

    def _score_options(
        self,
        batch: Batch,
        options: BatchOptions,
        clips: Float[Array, "videos clips width"],
        question: Float[Array, "labels width"],
        option_vectors: Float[Array, "labels options width"],
        train: bool | None,
    ) -> tuple[Float[Array, "labels options"], Float[Array, "labels options clips"]]:
        """Returns the logit of each option, and its attention logits e(o)."""
        attention_logits = self._compute_content_scores("fit", batch, clips, option_vectors, train)
        question_time_scores = self._compute_time_scores("when", batch, question[:, None])
        option_time_scores = self._compute_time_scores("usually", batch, option_vectors)
        attention_logits += question_time_scores + option_time_scores

        # The prior scores each option from the question alone, without the video.
        prior_query = _make_zero_dense(self.hyperparameters.width, "expected")(question)
        prior_logits = (prior_query[:, None] * option_vectors).mean(axis=-1)
        peaks = log_mean_exp_pool(attention_logits, batch.clip_mask[batch.video, None])
        return masked(peaks + prior_logits, options), attention_logits

    def _compute_content_scores(
        self,
        layer_name: str,
        batch: Batch,
        clips: Float[Array, "videos clips width"],
        texts: Float[Array, "labels texts width"],
        train: bool | None,
    ) -> Float[Array, "labels texts clips"]:
        """Returns (W u) · x_c / sqrt(width) for each text u and each clip c of its video."""
        width = self.hyperparameters.width
        query_vectors = _make_zero_dense(width, layer_name)(texts)
        query_vectors = Dropout(self.hyperparameters.dropout)(query_vectors, batch.label_id, train)
        return jnp.einsum("ltw,lcw->ltc", query_vectors / width**0.5, clips[batch.video])

    def _compute_time_scores(
        self, layer_name: str, batch: Batch, texts: Float[Array, "labels texts width"]
    ) -> Float[Array, "labels texts clips"]:
        """Returns time(u, c) for each text u and each clip c of its video."""
        valid_mask = batch.clip_mask[batch.video]
        clip_centers = jnp.arange(valid_mask.shape[1]) + 0.5
        clip_times = clip_centers / valid_mask.sum(axis=1, keepdims=True)  # t_c
        basis = jnp.cos(jnp.pi * clip_times[..., None] * jnp.arange(1, TEMPORAL_BASIS_COUNT + 1))
        coefficients = _make_zero_dense(TEMPORAL_BASIS_COUNT, layer_name)(texts)
        return (basis[:, None] * coefficients[:, :, None]).sum(-1)


class EvidenceSpanHead(nn.Module):
    """Scores each candidate span from curves over the evidence grid.

    A temporal convolution maps the zero-mean curves to the inside, start and end scores of
    `compute_span_logits`. Each span also has a learned bias.

    Attributes:
        kernel_radius: The number of grid steps that the convolution reads on each side.
    """

    kernel_radius: int = 4

    @nn.compact
    def __call__(self, curves: Float[Array, "... curves steps"]) -> Float[Array, "... spans"]:
        """Returns the logits of `CANDIDATE_SPANS` for `curves`."""
        offsets = range(-self.kernel_radius, self.kernel_radius + 1)
        filters_shape = (curves.shape[-2], 3, len(offsets))
        filters = self.param("filters", nn.initializers.normal(0.1), filters_shape)
        # A skip connection from the last curve to the inside score.
        filters = filters.at[-1, 0, self.kernel_radius].add(1)

        # A convolution with so few channels is fastest as one product with a banded matrix.
        shifts = np.stack([np.eye(GRID_STEP_COUNT, k=offset) for offset in offsets])
        banded_matrix = jnp.einsum("cok,kst->csot", filters, shifts)
        banded_matrix = banded_matrix.reshape(-1, 3 * GRID_STEP_COUNT)
        curves -= curves.mean(axis=-1, keepdims=True)
        scores = matmul(curves.reshape(*curves.shape[:-2], -1), banded_matrix)

        bias = SPAN_BIAS_SCALE * self.param("usual", nn.initializers.zeros, (len(CANDIDATE_SPANS),))
        inside_scores, start_scores, end_scores = jnp.split(scores, 3, axis=-1)
        return compute_span_logits(inside_scores, start_scores, end_scores) + bias


def subtract_video_mean(
    values: Float[Array, "videos clips channels"], valid_mask: Bool[Array, "videos clips 1"]
) -> Float[Array, "videos clips channels"]:
    """Returns `values` minus 0.6 times their mean over the clips in `valid_mask`.

    This attenuates the static background of a video relative to its events.
    """
    return values - VIDEO_MEAN_FRACTION * values.mean(axis=1, keepdims=True, where=valid_mask)


def log_mean_exp_pool(
    scores: Float[Array, "..."], valid_mask: Bool[Array, "..."], axis: int = -1
) -> Array:
    """Returns the soft maximum pool(`scores`) along `axis`, over the entries in `valid_mask`.

    Unlike log-sum-exp, it maps equal scores to their common value, whatever their number.
    """
    log_sum = nn.logsumexp(scores / POOLING_TEMPERATURE, axis=axis, where=valid_mask)
    return POOLING_TEMPERATURE * (log_sum - jnp.log(valid_mask.sum(axis=axis)))


def _make_zero_dense(features: int, name: str) -> nn.Module:
    """Returns a linear layer whose output is 0 at initialization."""
    return Dense(features, kernel_init=nn.initializers.zeros, name=name)
