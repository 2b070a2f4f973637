"""PyTorch reference implementations of the QA models in `vqa_jax.models`.

They are idiomatic PyTorch: library layers, precomputed text features, and one copy of the video
for each label. Inputs have no padding, so no time is spent on masks or sequence packing.

A constructor takes the data sizes and then the fields of `config.model`. `forward` takes `clips`,
`[labels, clips, feature_width]`, and the questions, and returns logits, `[labels, answers]`.
`load_flax_params` copies the Flax model's weights, so that tests can compare the outputs.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.torch_baselines.layers import (
    FlaxParams,
    TorchEnsembleLinear,
    assign_parameter,
    load_layer,
    load_module_dict,
    load_named_layers,
)
from vqa_jax.models.attend import POOLING_TEMPERATURE, TEMPORAL_BASIS_COUNT, VIDEO_MEAN_FRACTION


class TorchQAModel(nn.Module):
    """The base class of the QA models, which provides their loss."""

    def compute_loss(self, logits: Tensor, answers: Tensor) -> Tensor:
        """Returns the mean cross-entropy of `logits` for `answers`, over labels and members."""
        answers = answers.expand(logits.shape[:-1])
        return nn.functional.cross_entropy(logits.flatten(0, -2), answers.flatten())


class TorchAttend(TorchQAModel):
    """`attend`: an ensemble with question-guided attention. Its logits have a member axis first."""

    def __init__(
        self,
        feature_width: int,
        text_width: int,
        answer_count: int,
        members: int,
        width: int,
        dropout: float,
        input_dropout: float,
        text_dropout: float,
        **_: bool,
    ) -> None:
        super().__init__()
        layer_shapes = {
            "video": (feature_width, width),
            "question": (text_width, width),
            "gate": (width, width),
            "when": (width, TEMPORAL_BASIS_COUNT),
            "answer": (2 * width, answer_count),
            "peak": (width, answer_count),
            "counts": (width, answer_count),
        }
        self.layers = nn.ModuleDict(
            {name: TorchEnsembleLinear(members, *shape) for name, shape in layer_shapes.items()}
        )
        self.content_weights = nn.Parameter(torch.zeros(members, width))
        self.dropout = nn.Dropout(dropout)
        self.clip_dropout = nn.Dropout(input_dropout)
        self.text_dropout = nn.Dropout(text_dropout)

    def forward(self, clips: Tensor, sentence: Tensor) -> Tensor:
        layers = self.layers
        member_count = len(self.content_weights)
        clip_count = clips.shape[1]
        gelu = nn.GELU("tanh")
        clips = clips.expand(member_count, *clips.shape)
        sentence = sentence.expand(member_count, *sentence.shape)
        clips = gelu(layers["video"](self.clip_dropout(clips)))
        question = gelu(layers["question"](self.text_dropout(sentence)))
        gate = layers["gate"](question)

        clip_indices = torch.arange(clip_count, device=clips.device)
        frequencies = torch.arange(TEMPORAL_BASIS_COUNT, device=clips.device)[:, None] + 1
        temporal_basis = (np.pi * frequencies * (clip_indices + 0.5) / clip_count).cos()
        relevance = (clips @ (gate * self.content_weights[:, None])[..., None])[..., 0]
        attention = (relevance + layers["when"](question) @ temporal_basis).softmax(-1)
        context = (attention[:, :, None] @ clips)[:, :, 0]
        logits = layers["answer"](torch.cat([self.dropout(context * gate), question], -1))

        clip_logits = layers["peak"](clips * self.dropout(torch.ones_like(clips[:, :, :1])))
        log_mean_exp = (clip_logits / POOLING_TEMPERATURE).logsumexp(2) - np.log(clip_count)
        peak_logits = POOLING_TEMPERATURE * log_mean_exp - VIDEO_MEAN_FRACTION * clip_logits.mean(2)
        return logits + 2 * layers["counts"](question).sigmoid() * peak_logits

    def load_flax_params(self, params: FlaxParams) -> None:
        member_params = dict(params["members"])
        assign_parameter(self.content_weights, member_params.pop("what"))
        load_module_dict(self.layers, member_params)


class TorchEMN(TorchQAModel):
    """E-MN: an end-to-end memory network over a bidirectional LSTM's encoding of the clips."""

    def __init__(
        self,
        feature_width: int,
        vocabulary_size: int,
        answer_count: int,
        width: int,
        hops: int,
        memories: int,
    ) -> None:
        super().__init__()
        self.lstm = nn.LSTM(feature_width, width, batch_first=True, bidirectional=True)
        self.memory_projections = nn.ModuleList(
            nn.Linear(2 * width, width, bias=False) for _ in range(hops + 1)
        )
        self.time_embeddings = nn.Parameter(torch.zeros(hops + 1, memories, width))
        self.words = nn.Embedding(vocabulary_size, width)
        self.answer = nn.Linear(width, answer_count)

    def forward(self, clips: Tensor, words: Tensor) -> Tensor:
        encoded_clips, _ = self.lstm(clips)
        memories = [
            projection(encoded_clips) + time_embedding[: clips.shape[1]]
            for projection, time_embedding in zip(self.memory_projections, self.time_embeddings)
        ]
        state = self.words(words).sum(1, keepdim=True)
        for hop in range(len(memories) - 1):
            state = state + (state @ memories[hop].mT).softmax(-1) @ memories[hop + 1]
        return self.answer(state[:, 0])

    def load_flax_params(self, params: FlaxParams) -> None:
        _load_lstm_encoder(self.lstm, "_l0", params["forward"])
        _load_lstm_encoder(self.lstm, "_l0_reverse", params["backward"])
        for index, projection in enumerate(self.memory_projections):
            load_layer(projection, {"kernel": params[f"memory{index}"]})
        assign_parameter(self.time_embeddings, params["time"])
        load_named_layers(self, params, "words", "answer")


class TorchEVQA(TorchQAModel):
    """E-VQA: the elementwise product of LSTM encodings of the video and the question."""

    def __init__(
        self,
        feature_width: int,
        vocabulary_size: int,
        answer_count: int,
        word_width: int,
        width: int,
        joint_width: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.video_lstm = nn.LSTM(feature_width, width, batch_first=True)
        self.words = nn.Embedding(vocabulary_size, word_width)
        self.question_lstm = nn.LSTM(word_width, width, 2, batch_first=True)
        self.video_joint = nn.Linear(width, joint_width)
        self.question_joint = nn.Linear(4 * width, joint_width)
        self.answer = nn.Linear(joint_width, answer_count)
        self.dropout = nn.Dropout(dropout)

    def forward(self, clips: Tensor, words: Tensor) -> Tensor:
        _, (video_hidden, _) = self.video_lstm(clips)
        video = self.video_joint(self.dropout(video_hidden[0])).tanh()
        _, (hidden, cell) = self.question_lstm(self.words(words).tanh())
        question_state = torch.cat([hidden[0], cell[0], hidden[1], cell[1]], -1)
        question = self.question_joint(self.dropout(question_state)).tanh()
        return self.answer(self.dropout(video * question))

    def load_flax_params(self, params: FlaxParams) -> None:
        _load_lstm_encoder(self.video_lstm, "_l0", params["video"])
        _load_lstm_encoder(self.question_lstm, "_l0", params["lower"])
        _load_lstm_encoder(self.question_lstm, "_l1", params["upper"])
        load_named_layers(self, params, "words", "video_joint", "question_joint", "answer")


class TorchESA(TorchQAModel):
    """E-SA: an LSTM over the question that applies soft attention to the clips at each word."""

    def __init__(
        self,
        feature_width: int,
        vocabulary_size: int,
        answer_count: int,
        word_width: int,
        width: int,
        attention_width: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.clips = nn.Linear(feature_width, width)
        self.keys = nn.Linear(width, attention_width)
        self.query = nn.Linear(width, attention_width, bias=False)
        self.relevance = nn.Linear(attention_width, 1, bias=False)
        self.words = nn.Embedding(vocabulary_size, word_width)
        self.lstm_cell = nn.LSTMCell(word_width + width, width)
        self.answer = nn.Linear(width, answer_count)
        self.dropout = nn.Dropout(dropout)

    def forward(self, clips: Tensor, words: Tensor) -> Tensor:
        values = self.clips(clips)
        keys = self.keys(values)
        hidden = cell = torch.zeros_like(values[:, 0])
        for word in self.words(words).unbind(1):
            attention = self.relevance((keys + self.query(hidden)[:, None]).tanh()).softmax(1)
            context = (attention.mT @ values)[:, 0]
            hidden, cell = self.lstm_cell(torch.cat([word, context], -1), (hidden, cell))
        return self.answer(self.dropout(hidden))

    def load_flax_params(self, params: FlaxParams) -> None:
        recurrent_kernel, context_kernel = np.split(params["lstm"]["kernel"], 2)
        input_kernel = np.concatenate([params["input"]["kernel"], context_kernel])
        _load_lstm(self.lstm_cell, "", input_kernel, recurrent_kernel, params["input"]["bias"])
        for name in ("query", "relevance"):
            load_layer(getattr(self, name), {"kernel": params[name]})
        load_named_layers(self, params, "clips", "keys", "words", "answer")


class TorchESS(TorchQAModel):
    """E-SS: two stacked LSTMs that read the clips and then the question."""

    def __init__(
        self,
        feature_width: int,
        vocabulary_size: int,
        answer_count: int,
        input_width: int,
        width: int,
    ) -> None:
        super().__init__()
        self.clips = nn.Linear(feature_width, input_width)
        self.words = nn.Embedding(vocabulary_size, input_width)
        self.lower_lstm = nn.LSTM(input_width, width, batch_first=True)
        self.upper_lstm = nn.LSTM(width + input_width, width, batch_first=True)
        self.answer = nn.Linear(width, answer_count)

    def forward(self, clips: Tensor, words: Tensor) -> Tensor:
        # Both sequences are zero-padded to clips + words steps, with the clips first.
        video = nn.functional.pad(self.clips(clips), (0, 0, 0, words.shape[1]))
        lower_outputs, _ = self.lower_lstm(video)
        question = nn.functional.pad(self.words(words), (0, 0, clips.shape[1], 0))
        upper_inputs = torch.cat([lower_outputs, question.to(lower_outputs.dtype)], -1)
        _, (hidden, _) = self.upper_lstm(upper_inputs)
        return self.answer(hidden[0])

    def load_flax_params(self, params: FlaxParams) -> None:
        kernel = params["lower_input"]["kernel"]
        _load_lstm(self.lower_lstm, "_l0", kernel, params["lower"]["kernel"], params["lower_bias"])
        upper_input = params["upper_input"]
        kernel = np.concatenate([upper_input["kernel"], params["word_input"]["kernel"]])
        _load_lstm(self.upper_lstm, "_l0", kernel, params["upper"]["kernel"], upper_input["bias"])
        load_named_layers(self, params, "clips", "words", "answer")


def _load_lstm(
    lstm: nn.Module, suffix: str, input_kernel: Any, recurrent_kernel: Any, bias: Any
) -> None:
    """Loads the layer of `lstm` whose parameter names end in `suffix`."""
    forget_gate_bias = np.repeat([0, 1, 0, 0], len(bias) // 4)  # A constant in the Flax cell.
    values = {
        "weight_ih": input_kernel.T,
        "weight_hh": recurrent_kernel.T,
        "bias_ih": bias,
        "bias_hh": forget_gate_bias,
    }
    for name, value in values.items():
        assign_parameter(getattr(lstm, name + suffix), value)


def _load_lstm_encoder(lstm: nn.Module, suffix: str, params: FlaxParams) -> None:
    """Loads one layer of `lstm` from the `params` of a Flax `LstmEncoder`."""
    input_layer = params["input"]
    _load_lstm(lstm, suffix, input_layer["kernel"], params["lstm"]["kernel"], input_layer["bias"])
