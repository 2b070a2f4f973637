"""The hyperparameters of every built-in QA model, loss and method, with their defaults.

Each default is written only here. `configs/qa.py`, the Flax modules and the functions all read it
from these classes, so `Attend(vocabulary, answers)` builds the model of `--config=qa`. The
attribute names are config fields, and are stored in `run.json`. This module does not import JAX.

Sizes that Zeng et al. leave open come from the models that they extend, or are vidsift's choice.
"""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttendHyperparameters:
    """The fields of `config.model` for `attend`.

    Attributes:
        members: The number of independently initialized networks in the ensemble.
        width: The hidden size of each member.
        dropout: The dropout rate of the hidden states.
        input_dropout: The dropout rate of the clip features.
        text_dropout: The dropout rate of the question and option embeddings.
        peaks: Whether an open question's logits include each answer's peak, which is the soft
            maximum over the clips of a score for that answer.
    """

    members: int = 4
    width: int = 128
    dropout: float = 0.5
    input_dropout: float = 0.5
    text_dropout: float = 0.1
    peaks: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class EMNHyperparameters:
    """The fields of `config.model` for `e_mn` (Zeng et al., Figure 4a).

    Attributes:
        width: The size of each LSTM's state, the memories and the word embeddings. The paper gives
            500 for the LSTM.
        hops: The number of attention passes over the memories, as in MemN2N.
        memories: The number of temporal encodings, and so the maximum of `config.clips`. The paper
            gives 500.
    """

    width: int = 500
    hops: int = 3
    memories: int = 500


@dataclasses.dataclass(frozen=True, kw_only=True)
class EVQAHyperparameters:
    """The fields of `config.model` for `e_vqa` (Zeng et al., Figure 4b).

    Attributes:
        word_width: The size of the word embeddings.
        width: The state size of the video LSTM and of both question LSTM layers.
        joint_width: The size of the joint space in which video and question are multiplied.
        dropout: The dropout rate of the LSTMs' final states and of the joint representation.
    """

    word_width: int = 200
    width: int = 512
    joint_width: int = 1024
    dropout: float = 0.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class ESAHyperparameters:
    """The fields of `config.model` for `e_sa` (Zeng et al., Figure 4c).

    Attributes:
        word_width: The size of the word embeddings.
        width: The size of the LSTM's state and of the projected clips.
        attention_width: The hidden size of the additive attention.
        dropout: The dropout rate of the LSTM's final state.
    """

    word_width: int = 468
    width: int = 512
    attention_width: int = 128
    dropout: float = 0.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class ESSHyperparameters:
    """The fields of `config.model` for `e_ss` (Zeng et al., Figure 4d).

    Attributes:
        input_width: The size of the projected clips and of the word embeddings.
        width: The state size of both LSTM layers.
    """

    input_width: int = 500
    width: int = 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class RetrievalHyperparameters:
    """The fields of `config.model` for `retrieval` (Zeng et al., "Baseline method").

    Attributes:
        neighbours: The number of nearest training questions that vote on the answer.
    """

    neighbours: int = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class CrossEntropyHyperparameters:
    """The fields of `config.loss` for `cross_entropy`. A config lists them only if they are set.

    Attributes:
        evidence: The weight of the evidence loss, for labels that have true windows.
    """

    evidence: float = 0.2


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelfPacedHyperparameters:
    """The fields of `config.method` for `self_paced` (Zeng et al., "Self-paced learning").

    Attributes:
        share: The fraction of the pairs whose first ratio is below the threshold γ. The paper uses
            10%.
        max_rounds: The maximum number of times that the model is trained. The paper has no limit.
    """

    share: float = 0.1
    max_rounds: int = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class QASiftHyperparameters:
    """The fields of `config.method` for `sift`.

    Attributes:
        folds: The number of cross-validation folds, each of which trains one model.
        fold_length: The training length of each fold model, as a fraction of `config.epochs`.
    """

    folds: int = 4
    fold_length: float = 1.0
