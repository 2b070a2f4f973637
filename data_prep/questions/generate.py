"""Reads a table of video descriptions, generates question-answer pairs and writes them as CSV."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from etils import epath
from tqdm import tqdm

from core_jax.errors import UserError
from core_jax.io import files, records, tables
from core_jax.io.key_map import KeyMap
from data_prep.annotations.column_aliases import SPLIT_ALIASES, VIDEO_ALIASES
from data_prep.questions import negatives, parser, rank
from data_prep.questions.simplify import extract_clauses
from data_prep.questions.transform import YES_NO_QUESTION_TYPE

if TYPE_CHECKING:
    from spacy.tokens import Doc

PARSE_CHUNK_SIZE = 256  # The number of descriptions whose parses are in memory at one time.
DESCRIPTION_COLUMN_ALIASES = {
    "video": (*VIDEO_ALIASES, "id"),
    "description": ("descriptions", "caption", "sentence", "text"),
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class VideoDescription:
    """One description of a video. A video can have several.

    Attributes:
        video: The video's id.
        text: One or more English sentences.
        split: The video's split in lowercase, or "" if there are no splits.
    """

    video: str
    text: str
    split: str = ""


class GeneratedPair(NamedTuple):
    """A generated question with its answer.

    Attributes:
        video: The id of the video that the question is about.
        question: The question.
        answer: Its answer.
        question_type: "yes/no", "who", "what", "where", "when", "whose" or "how many".
        sentence: The source sentence. For a "no" answer, it describes another video.
        split: The video's split, or "" if there are no splits.
    """

    video: str
    question: str
    answer: str
    question_type: str
    sentence: str
    split: str


_PAIR_KEY_MAP = KeyMap(
    GeneratedPair,
    video="video",
    question="question",
    answer="answer",
    question_type="type",
    sentence="sentence",
    split="split",
)

# For each video id, its pairs by (question, answer), in the order in which they are written.
_PairsByVideo = dict[str, dict[tuple[str, str], GeneratedPair]]


def read_descriptions(path: epath.PathLike) -> list[VideoDescription]:
    """Returns the nonempty descriptions in a table.

    Args:
        path: A delimited table with the columns `video`, `description` and optionally `split`.

    Raises:
        UserError: If there are no descriptions, a row lacks its video id or its split, or a video
            is in two splits.
    """
    rows = records.parse_table_records(
        files.read_text(path), path, DESCRIPTION_COLUMN_ALIASES, {"split": SPLIT_ALIASES}
    )
    rows = [row for row in rows if row.fields["description"]]
    if not rows:
        raise UserError(f"{path}: there are no descriptions under the header")
    has_splits = any(row.fields["split"] for row in rows)
    first_rows: dict[str, records.Record] = {}
    descriptions = []
    for row in rows:
        video_id = row.fields["video"]
        split = row.fields["split"]
        if not video_id:
            raise UserError(f"{row.source_location}: a description with no video")
        if has_splits and not split:
            raise UserError(f"{row.source_location}: no split, though other rows have one")
        first_row = first_rows.setdefault(video_id, row)
        if first_row.fields["split"].casefold() != split.casefold():
            raise UserError(
                f"{row.source_location}: video {video_id} is in the split {split!r} here, "
                f"but in {first_row.fields['split']!r} on line {first_row.line_number}"
            )
        descriptions.append(VideoDescription(video_id, row.fields["description"], split.casefold()))
    return descriptions


def write_generated_pairs(path: epath.PathLike, pairs: Sequence[GeneratedPair]) -> None:
    """Writes `pairs` to `path` for `prepare qa`, with a `split` column only if they have splits."""
    header = _PAIR_KEY_MAP.stored_keys
    if not any(pair.split for pair in pairs):
        header.remove("split")
    rows = map(_PAIR_KEY_MAP.to_dict, pairs)
    tables.write_table(path, header, ([row[column] for column in header] for row in rows))


def generate_qa_pairs(
    descriptions: Sequence[VideoDescription], seed: int = 0
) -> list[GeneratedPair]:
    """Generates question-answer pairs from descriptions.

    Args:
        descriptions: The descriptions of all splits. A "no" question comes from the same split.
        seed: The seed for pairing the videos that exchange questions.

    Returns:
        The pairs, grouped by split and then by video, in the order of `descriptions`.

    Raises:
        UserError: If spaCy or its English pipeline is not installed.
    """
    descriptions_by_split = defaultdict(list)
    for description in descriptions:
        descriptions_by_split[description.split].append(description)
    pairs = []
    for split_descriptions in descriptions_by_split.values():
        pairs += _generate_split_pairs(split_descriptions, seed)
    return pairs


def parse_descriptions(
    descriptions: Sequence[VideoDescription],
) -> Iterator[tuple[VideoDescription, list[str], list[Doc]]]:
    """Yields each of `descriptions` with its sentences and their parses, and shows progress."""
    with tqdm(total=len(descriptions), unit="description", disable=None) as progress_bar:
        for chunk in itertools.batched(descriptions, PARSE_CHUNK_SIZE, strict=False):
            sentence_lists = [parser.split_sentences(description.text) for description in chunk]
            docs = iter(parser.parse_sentences(list(itertools.chain.from_iterable(sentence_lists))))
            for description, sentences in zip(chunk, sentence_lists):
                yield description, sentences, list(itertools.islice(docs, len(sentences)))
            progress_bar.update(len(chunk))


def _generate_split_pairs(
    descriptions: Sequence[VideoDescription], seed: int
) -> list[GeneratedPair]:
    """Returns the pairs of one split, grouped by video."""
    pairs_by_video: _PairsByVideo = defaultdict(dict)
    concepts_by_video: dict[str, set[str]] = defaultdict(set)
    positives = []
    for description, sentences, docs in parse_descriptions(descriptions):
        video_id = description.video
        for sentence, doc, clauses in zip(sentences, docs, extract_clauses(docs)):
            concepts_by_video[video_id] |= negatives.extract_concepts(sentence, doc)
            for question, clause in rank.select_best_questions(clauses):
                key = question.text, question.answer
                if key in pairs_by_video[video_id]:
                    continue
                pairs_by_video[video_id][key] = GeneratedPair(
                    video_id, *key, question.question_type, sentence, description.split
                )
                if question.question_type == YES_NO_QUESTION_TYPE:
                    positive = negatives.make_positive_question(video_id, question.text, clause)
                    positives.append(positive)
    paired_positives = _add_negative_pairs(pairs_by_video, positives, concepts_by_video, seed)
    _remove_unpaired_positives(pairs_by_video, positives, paired_positives)
    return [pair for pairs in pairs_by_video.values() for pair in pairs.values()]


def _add_negative_pairs(
    pairs_by_video: _PairsByVideo,
    positives: Sequence[negatives.PositiveQuestion],
    concepts_by_video: Mapping[str, set[str]],
    seed: int,
) -> set[negatives.PositiveQuestion]:
    """Adds "no" pairs to `pairs_by_video`, and returns the positives that were exchanged."""
    paired_positives = set()
    for first, second in negatives.pair_negative_questions(positives, concepts_by_video, seed):
        for positive, target_video_id in (first, second.video), (second, first.video):
            source_pair = pairs_by_video[positive.video][positive.question, "yes"]
            negative_pair = source_pair._replace(video=target_video_id, answer="no")
            pairs_by_video[target_video_id][positive.question, "no"] = negative_pair
            paired_positives.add(positive)
    return paired_positives


def _remove_unpaired_positives(
    pairs_by_video: _PairsByVideo,
    positives: Sequence[negatives.PositiveQuestion],
    paired_positives: set[negatives.PositiveQuestion],
) -> None:
    """Removes the "yes" pairs that no "no" balances, but leaves each video at least one."""
    covered_video_ids = {positive.video for positive in paired_positives}
    unbalanced_count = 0
    for positive in positives:
        if positive.video not in covered_video_ids:
            covered_video_ids.add(positive.video)
            unbalanced_count += 1
        elif positive not in paired_positives:
            del pairs_by_video[positive.video][positive.question, "yes"]
    if unbalanced_count:
        logger.warning('Videos with a yes question and no "no" to balance it: %d', unbalanced_count)
