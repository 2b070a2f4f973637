"""Checks and ranks the answer options of a question that is asked of a trained run."""

import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from core_jax.data.tokenizers import UNKNOWN_TOKEN_ID, encode_option
from core_jax.dataset import Split
from core_jax.errors import UserError
from vqa_jax.answers import YES_NO_ANSWERS, Answer, normalize_answer

if TYPE_CHECKING:
    from vidsift.runs.loading import TrainedRun

MAX_CACHED_OPTION_SETS = 16  # Each set of options needs its own compilation.

logger = logging.getLogger(__name__)


def check_option_words(run: TrainedRun, options: Sequence[str]) -> None:
    """Logs a warning for options whose words are not in the vocabulary of `run`.

    Args:
        run: The run. Nothing is checked unless it has learned word embeddings.
        options: The answer options of one question.

    Raises:
        UserError: If all options have the same token ids, so that the model cannot distinguish
            them. The options "yes" and "no" apply to any question, so they only get the warning.
    """
    if not run.uses_word_embeddings:
        return
    vocabulary_ids = run.predictor.preprocessor.token_ids
    encodings = [frozenset(encode_option(option, vocabulary_ids)) for option in options]
    encoding_counts = Counter(encodings)
    is_yes_no = set(map(normalize_answer, options)) == set(YES_NO_ANSWERS)
    if len(encoding_counts) == 1 and not is_yes_no:
        raise UserError(
            "the run knows none of the words that tell the options apart: its vocabulary comes "
            "from its training texts"
        )
    unknown_options = [
        option
        for option, token_ids in zip(options, encodings)
        if encoding_counts[token_ids] > 1 or token_ids == {UNKNOWN_TOKEN_ID}
    ]
    if unknown_options:
        logger.warning("The run does not know the words of: %s", " | ".join(unknown_options))


class OpenOptionRanker:
    """Answers multiple-choice questions with a `run` that was trained on open questions.

    The run's softmax is restricted to the answer classes that the options name.
    """

    def __init__(self, run: TrainedRun) -> None:
        self._run = run
        self._task: Any = run.predictor.task
        self._get_restricted_run = functools.lru_cache(MAX_CACHED_OPTION_SETS)(self._restrict_run)

    def rank_options(self, split: Split, options: Sequence[str]) -> list[Answer]:
        """Returns the most probable options, with probabilities normalized over `options`.

        Args:
            split: A split with one label, an open question.
            options: The answer options.

        Raises:
            UserError: If an option is not among the run's answers, or two are the same answer.
        """
        classes = self._task.find_option_classes(options)
        choice_by_answer = {
            self._task.answers[class_index]: choice for choice, class_index in enumerate(classes)
        }
        restricted_run = self._get_restricted_run(tuple(sorted(classes)))
        [answers] = restricted_run.rank_predictions(split, pad_shapes=True)
        ranked_options = []
        for answer in answers:
            choice = choice_by_answer[answer.answer]
            ranked_options.append(
                Answer.from_fields(options[choice], answer.probability, choice, answer.evidence)
            )
        return ranked_options

    def _restrict_run(self, classes: tuple[int, ...]) -> TrainedRun:
        """Returns the run with a task that predicts only `classes`."""
        return self._run.with_task(dataclasses.replace(self._task, allowed_classes=classes))
