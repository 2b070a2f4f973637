"""`vidsift evaluate`: scores a trained run on its own dataset or on another one."""

import argparse
import json

from core_jax.errors import UserError
from vidsift.commands.arguments.common import add_trust_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.add_argument("run", metavar="RUN", help="a finished run, an export, or hf://OWNER/NAME")
    parser.add_argument(
        "--data",
        metavar="DIR",
        help="the dataset to evaluate on, prepared with the same encoders as the run's (default: "
        "the dataset that the run was trained on; an export has none)",
    )
    parser.add_argument(
        "--split",
        action="append",
        default=[],
        metavar="NAME",
        help="a split to evaluate; repeatable (default: all splits except train)",
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        help="a new or empty directory for metrics.json, the predictions and the per-label scores "
        "(default: only print the metrics)",
    )
    parser.add_argument(
        "--batch-size",
        type=int,
        default=256,
        metavar="N",
        help="labels per batch; it affects memory and speed, but not the results "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "--retrieval",
        action="store_true",
        help="for moments, also search all videos of the split for each query, and report the "
        "video retrieval (VR) and corpus moment retrieval (VCMR) metrics",
    )
    add_trust_argument(parser)


def run_command(args: argparse.Namespace) -> None:
    """Prints the metrics of `args.run` as JSON, and writes its predictions to `args.out`."""
    from core_jax.dataset import Dataset
    from core_jax.distributed.initialization import enable_compilation_cache
    from vidsift.runs.directory import RunDirectory
    from vidsift.runs.loading import load_run
    from vidsift.sharing.directory import is_export

    output_run = RunDirectory(args.out) if args.out else None
    if output_run and output_run.path.exists() and any(output_run.path.iterdir()):
        raise UserError(f"{args.out} is not empty. Choose another --out.")
    if args.batch_size < 1:
        raise UserError(f"--batch-size must be at least 1, not {args.batch_size}")
    if not args.data and is_export(args.run):
        raise UserError(f"{args.run} is an exported model, which has no dataset. Give --data.")
    enable_compilation_cache()
    run = load_run(args.run, args.trust_code, eval_batch_size=args.batch_size)
    dataset = Dataset(args.data or run.predictor.config["data"])
    split_names = args.split or [name for name in dataset.split_names if name != "train"]
    if not split_names:
        raise UserError(f"{dataset.path} has only a train split; to score that, give --split train")
    if not output_run and not any(dataset.split(name).has_ground_truth for name in split_names):
        raise UserError(f"{dataset.path} has no labels to score. For its predictions, give --out.")
    metrics = run.evaluate_dataset(
        dataset, split_names, output_run, include_retrieval=args.retrieval
    )
    print(json.dumps(metrics, indent=2))
