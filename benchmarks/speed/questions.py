"""Measures the CPU time, memory and coverage of question generation on a table of descriptions.

python -m benchmarks.speed.questions DESCRIPTIONS.csv [--videos 18100] [--coverage]
"""

import argparse
import itertools
import resource
import time
from collections import defaultdict

from data_prep.questions.generate import VideoDescription, generate_qa_pairs, read_descriptions
from data_prep.questions.parser import parse_sentences, split_sentences
from data_prep.questions.rank import select_best_questions
from data_prep.questions.simplify import extract_clauses


def read_repeated_descriptions(path: str, video_count: int | None) -> list[VideoDescription]:
    """Reads `path`, and repeats its videos under new IDs up to `video_count`, if that is given."""
    texts_by_video = defaultdict(list)
    for description in read_descriptions(path):
        texts_by_video[description.video].append(description.text)
    repeated_videos = itertools.cycle(texts_by_video.values())
    videos = itertools.islice(repeated_videos, video_count or len(texts_by_video))
    return [
        VideoDescription(str(index), text) for index, texts in enumerate(videos) for text in texts
    ]


def yields_question(text: str) -> bool:
    """Returns whether at least one question can be generated from `text`."""
    sentences = parse_sentences(split_sentences(text))
    return any(select_best_questions(clauses) for clauses in extract_clauses(sentences))


def main() -> None:
    """Prints the number of QA pairs, the resources used and, optionally, the coverage."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("descriptions")
    parser.add_argument("--videos", type=int, help="repeat the table's videos up to this number")
    parser.add_argument(
        "--coverage", action="store_true", help="count the descriptions that yield a question"
    )
    args = parser.parse_args()
    descriptions = read_repeated_descriptions(args.descriptions, args.videos)

    start_time = time.process_time()
    pairs = generate_qa_pairs(descriptions)
    cpu_seconds = time.process_time() - start_time
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{len(descriptions)} descriptions, {len(pairs)} pairs")
    print(f"{cpu_seconds:.0f} s of CPU time, {peak_mib:.0f} MiB of peak memory")
    if args.coverage:
        covered_count = sum(yields_question(description.text) for description in descriptions)
        coverage = covered_count / len(descriptions)
        print(f"{covered_count} descriptions ({coverage:.1%}) yield a question")


if __name__ == "__main__":
    main()
