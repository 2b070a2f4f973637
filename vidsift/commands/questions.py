"""`vidsift questions`: generates question-answer pairs from video descriptions."""

import argparse
from collections import Counter

from core_jax.errors import UserError
from vidsift.commands.arguments.descriptions import (
    add_description_arguments,
    read_input_descriptions,
)

CHECKSUM_MARKER_DIRECTORY_NAME = ".questions"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    add_description_arguments(parser, "the table of question-answer pairs to write")
    parser.add_argument(
        "--seed",
        type=int,
        default=0,
        metavar="N",
        help='the random seed for sampling the questions whose answer is "no" '
        "(default: %(default)s)",
    )


def run_command(args: argparse.Namespace) -> None:
    """Writes the pairs for `args.descriptions` to `args.out`, and prints their counts by type."""
    from data_prep.jobs.output_guard import replace_output
    from data_prep.questions import generate

    descriptions = read_input_descriptions(args)
    pairs = generate.generate_qa_pairs(descriptions, args.seed)
    if not pairs:
        raise UserError(
            f"{args.descriptions}: no description gave a question. "
            "They must be English sentences that say what someone or something does."
        )
    marker_directory = args.out.parent / CHECKSUM_MARKER_DIRECTORY_NAME
    with replace_output(args.out, marker_directory, back_up_edits=True) as temporary_path:
        generate.write_generated_pairs(temporary_path, pairs)

    labeled_count = len({pair.video for pair in pairs})
    video_count = len({description.video for description in descriptions})
    print(f"{args.out}: {len(pairs)} pairs for {labeled_count} of {video_count} videos")
    # Yes/no questions are counted by their answer, and the others by their type.
    category_counts = Counter(
        pair.answer if pair.question_type == generate.YES_NO_QUESTION_TYPE else pair.question_type
        for pair in pairs
    )
    print(", ".join(f"{category} {count}" for category, count in category_counts.most_common()))
