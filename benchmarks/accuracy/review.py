"""Measures the gain from reviewing labels, with a simulated reviewer.

    python -m benchmarks.accuracy.review DATASET HUMAN_DATASET DIRECTORY [COUNT ...]

The reviewer corrects COUNT of the labels that have a counterpart in the `train` split of
HUMAN_DATASET, either in the order of `sift`'s audit or in random order. `sift` is then retrained.
"""

import argparse
import dataclasses
from pathlib import Path

import numpy as np

from core_jax.data.clip_features import group_labels_by_video
from core_jax.dataset import Dataset, Split
from core_jax.distributed.initialization import enable_compilation_cache
from core_jax.io.files import read_jsonl
from core_jax.io.tables import write_table
from core_jax.schema import Moment
from vidsift.config import load_config
from vidsift.runs.directory import RunDirectory
from vidsift.training import train_and_evaluate

# Two sentences describe the same event if their centered embeddings have a higher cosine.
SAME_EVENT_SIMILARITY = 0.55
REVIEW_COLUMNS = ("qid", "corrected_query", "corrected_start", "corrected_end", "verdict")


def find_corrections(noisy_split: Split, human_split: Split) -> dict[str, Moment]:
    """Returns, by qid, the correction in `human_split` of each label of `noisy_split` that has one.

    If both splits list the same videos in the same order, their labels correspond one to one.
    Otherwise a label keeps its query, and takes the window of the most similar human sentence for
    its video, provided that the similarity exceeds `SAME_EVENT_SIMILARITY`.
    """
    noisy_labels = noisy_split.labels
    human_labels = human_split.labels
    if [label.video for label in noisy_labels] == [label.video for label in human_labels]:
        return {str(noisy.qid): human for noisy, human in zip(noisy_labels, human_labels)}
    mean_embedding = human_split.sentence_embeddings.mean(axis=0, dtype=float)

    def normalize_embeddings(split: Split) -> np.ndarray:
        centered = split.sentence_embeddings - mean_embedding
        return centered / np.linalg.norm(centered, axis=1, keepdims=True)

    human_embeddings = normalize_embeddings(human_split)
    index_groups = group_labels_by_video(human_split.video_index)
    human_indices_by_video = dict(zip(human_split.video_ids, index_groups))
    corrections = {}
    for label, embedding in zip(noisy_labels, normalize_embeddings(noisy_split)):
        human_indices = human_indices_by_video.get(label.video, np.zeros(0, int))
        similarities = human_embeddings[human_indices] @ embedding
        if (similarities > SAME_EVENT_SIMILARITY).any():
            human_label = human_labels[human_indices[similarities.argmax()]]
            corrections[str(label.qid)] = dataclasses.replace(human_label, text=label.text)
    return corrections


def main() -> None:
    """Prints the mIoU without review, and after each number of random and audit-ordered reviews."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("dataset", "human_dataset", "directory"):
        parser.add_argument(name, type=Path)
    parser.add_argument("counts", type=int, nargs="*", default=[300, 1000])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--members", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    enable_compilation_cache()
    corrections = find_corrections(
        Dataset(args.dataset).split("train"), Dataset(args.human_dataset).split("train")
    )
    overrides = {
        "data": str(args.dataset),
        "epochs": args.epochs,
        "seed": args.seed,
        "model.members": args.members,
    }

    def train_with_review(run_name: str, qids: list[str]) -> None:
        review_path = args.directory / f"{run_name}.csv"
        rows = [
            (qid, corrections[qid].text, *corrections[qid].windows[0], "corrected") for qid in qids
        ]
        if rows:
            write_table(review_path, REVIEW_COLUMNS, rows)
        review_override = {"labels.review": str(review_path) if rows else ""}
        config = load_config("moments:sift", overrides | review_override)
        for split, metrics in train_and_evaluate(config, args.directory / run_name).items():
            print(f"{run_name}: {split} mIoU {metrics['mIoU']:.1f}", flush=True)

    train_with_review("none", [])
    audit_rows = read_jsonl(RunDirectory(args.directory / "none").audit_jsonl_path)
    ranked_qids = [str(row["qid"]) for row in audit_rows if str(row["qid"]) in corrections]
    shuffled_qids = np.random.default_rng(args.seed).permutation(ranked_qids).tolist()
    for review_count in args.counts:
        if review_count < len(corrections):
            train_with_review(f"random-{review_count}", shuffled_qids[:review_count])
        run_name = f"audit-{min(review_count, len(corrections))}"
        train_with_review(run_name, ranked_qids[:review_count])


if __name__ == "__main__":
    main()
