"""`vidsift ask`: answers questions about videos, with a trained run or a multimodal model."""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from core_jax.errors import UserError
from core_jax.io.timestamps import parse_seconds
from core_jax.schema import Qid, WindowSeconds
from vidsift.commands.arguments.common import add_column_argument, parse_columns
from vidsift.commands.arguments.endpoint import (
    add_endpoint_arguments,
    create_endpoint,
    report_error_counts,
)
from vidsift.commands.arguments.model import add_model_arguments, load_model

if TYPE_CHECKING:
    from data_prep.annotations.annotation_set import AnnotationSet
    from vidsift.zero_shot import ZeroShotAnswerer
    from vqa_jax.answers import Answer

RESPONSE_CACHE_DIRECTORY_NAME = "ask-replies"
# The destinations of the flags that apply only with `--run`, and only with `--endpoint`.
RUN_ONLY_FLAGS = ("run", "encoder", "encoder_weights", "fps", "duration")
ENDPOINT_ONLY_FLAGS = ("model", "frames", "instructions", "blind", "key_variable")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument(
        "video",
        type=Path,
        metavar="VIDEO",
        help="a video file; with --run also a feature file, and with --endpoint also a directory "
        "of videos",
    )
    parser.add_argument(
        "questions",
        nargs="+",
        metavar="QUESTION",
        help="one or more questions, each in quotes; for a directory, one annotation file",
    )
    parser.add_argument(
        "--options",
        "--option",
        action="extend",
        nargs="+",
        default=[],
        metavar="TEXT",
        help="the answer options of a multiple-choice question, each in quotes",
    )
    parser.add_argument(
        "--clip",
        nargs=2,
        metavar=("START", "END"),
        help="use only this interval of the video, in seconds or as MM:SS (default: all of it)",
    )
    add_model_arguments(parser)
    add_endpoint_arguments(parser, required=False)
    parser.add_argument(
        "--blind",
        action="store_true",
        help="send the endpoint a blank image, to measure what the questions alone achieve",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="for a directory, the .jsonl file of predictions to write; responses are cached in "
        f"{RESPONSE_CACHE_DIRECTORY_NAME}/ next to it",
    )
    parser.add_argument(
        "--split",
        metavar="NAME",
        help="for a directory, answer only the rows with this value in the annotation file's "
        "split column (default: all rows)",
    )
    add_column_argument(parser)


def run_command(args: argparse.Namespace) -> None:
    """Prints the answers for one video, or writes those for a directory to `args.out`."""
    from data_prep.dataset.query_encoding import normalize_answer_options

    _validate_model_flags(args)
    _validate_input_flags(args)
    normalize_answer_options(args.options)  # Rejects invalid options before any video is read.
    clip = _parse_clip(*args.clip) if args.clip else None
    if args.video.is_dir():
        _answer_annotation_file(args)
        return
    if args.endpoint:
        from vidsift.zero_shot import get_response_cache_directory

        model: Any = _create_answerer(args, get_response_cache_directory(args.cache))
        video = model.encode(args.video)
    else:
        model = load_model(args, "ask", args.questions)
        video = model.encode(args.video, args.duration)
    print_answers = _print_json if args.json else _print_text
    for question in args.questions:
        answers = model.ask(video, question, args.options, clip)
        print_answers(question, answers[: args.top])


def _parse_clip(start_text: str, end_text: str) -> WindowSeconds:
    try:
        start = parse_seconds(start_text)
        end = parse_seconds(end_text)
    except ValueError as error:
        raise UserError(f"--clip: {error}") from None
    if not 0 <= start < end:
        raise UserError(f"--clip needs 0 <= START < END, not {start_text} and {end_text}")
    return start, end


def _validate_model_flags(args: argparse.Namespace) -> None:
    """Raises `UserError` unless `args` selects either a run or an endpoint, and not both."""
    if not args.run and not (args.endpoint and args.model):
        raise UserError("give a --run that was trained for qa, or an --endpoint and its --model")
    explicit_flags = set(getattr(args, "explicit_values", ()))
    if args.blind:
        explicit_flags.add("blind")
    mode_flag = "--endpoint" if args.endpoint else "--run"
    for name in RUN_ONLY_FLAGS if args.endpoint else ENDPOINT_ONLY_FLAGS:
        if name in explicit_flags:
            raise UserError(f"--{name.replace('_', '-')} does not go with {mode_flag}")
    if args.top < 1:
        raise UserError(f"--top must be at least 1, not {args.top}")


def _validate_input_flags(args: argparse.Namespace) -> None:
    """Raises `UserError` for a flag that does not apply to a file, or to a directory."""
    if not args.video.is_dir():
        if args.out or args.split or args.column:
            raise UserError(
                f"--out, --split and --column go with a directory of videos, not {args.video}"
            )
        return
    if args.run:
        raise UserError("for a run's answers to a file of questions, use `prepare` and `evaluate`")
    if args.clip:
        raise UserError("--clip goes with one video. A file has columns clip_start and clip_end.")
    if len(args.questions) > 1 or args.options or not str(args.out).endswith(".jsonl"):
        raise UserError("a directory takes one annotation file, and --out FILE.jsonl")


def _create_answerer(args: argparse.Namespace, cache_directory: Path) -> ZeroShotAnswerer:
    from vidsift.zero_shot import ZeroShotAnswerer

    return ZeroShotAnswerer(
        create_endpoint(args, cache_directory),
        frame_count=args.frames,
        instructions=args.instructions,
        use_schema=not args.no_schema,
        use_blank_image=args.blind,
    )


def _answer_annotation_file(args: argparse.Namespace) -> None:
    """Answers every question of an annotation file, and writes the predictions to `args.out`."""
    from core_jax.io.files import write_text
    from data_prep.jobs.output_guard import replace_output, require_replaceable_output
    from data_prep.jobs.state import acquire_exclusive_lock
    from data_prep.label_readers import QA_READER
    from data_prep.labelling.responses import LabelingError

    cache_directory = args.out.parent / RESPONSE_CACHE_DIRECTORY_NAME
    answerer = _create_answerer(args, cache_directory)
    reader = QA_READER.bind_columns(parse_columns(args.column, QA_READER.annotation_roles))
    questions = reader.read_annotations(args.questions[0], args.split, allow_unlabeled=True)
    questions.validate_and_log_summary("questions")
    lock_path = cache_directory / f"{args.out.name}.lock"
    with acquire_exclusive_lock(lock_path, f"{args.out}: another ask is writing it"):
        require_replaceable_output(args.out, cache_directory)  # Fails before any paid request.
        results = answerer.answer_questions(questions, args.video, args.workers)
        answers = {
            qid: result for qid, result in results.items() if not isinstance(result, LabelingError)
        }
        if answers:
            for path, content in _format_prediction_files(args.out, questions, answers).items():
                with replace_output(path, cache_directory) as temporary_path:
                    write_text(temporary_path, content)
                print(f"{path}: answers to {len(answers):,} of {len(results):,} questions")
    errors = [result for result in results.values() if isinstance(result, LabelingError)]
    report_error_counts(errors, "questions")
    if not answers:
        raise UserError(f"no question got an answer, so {args.out} was not written")


def _format_prediction_files(
    output_path: Path, questions: AnnotationSet, answers: Mapping[Qid, Answer]
) -> dict[Path, str]:
    """Returns the files for `vidsift score` and for the benchmarks' own scorers, by path."""
    from core_jax.io.files import format_jsonl
    from vqa_jax.submissions import build_qa_submissions

    records = [
        {"qid": label.qid, "video": label.video, label.TEXT_COLUMN: label.text}
        | answers[label.qid].to_record()
        for label in questions.labels
        if label.qid in answers
    ]
    contents = {output_path: format_jsonl(records)}
    all_labels = [*questions.labels, *questions.rejected_labels]
    submissions = build_qa_submissions(all_labels, [answers.get(label.qid) for label in all_labels])
    for suffix, submission in submissions.items():
        contents[output_path.with_suffix(suffix)] = format_jsonl([submission])
    return contents


def _print_json(question: str, answers: Sequence[Answer]) -> None:
    print(json.dumps({"question": question, **answers[0].to_record(), "answers": answers}))


def _print_text(question: str, answers: Sequence[Answer]) -> None:
    print(question)
    for answer, probability in answers:
        if probability is None:
            print(f"  {answer}")
        else:
            print(f"  {probability:6.1%}  {answer}")
    if evidence := answers[0].evidence:
        print(f"  Seen from {evidence.start:.1f} to {evidence.end:.1f} s")
