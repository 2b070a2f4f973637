"""Builds a dataset's report: the sizes and distributions that dataset papers usually give."""

from typing import Any

import numpy as np
from etils import epath

from core_jax.data.tokenizers import tokenize_words
from core_jax.dataset import Dataset, Split
from vidsift.report import charts
from vidsift.report.charts import ReportExample
from vidsift.report.thumbnails import add_thumbnail_strips
from vidsift.task_registry import get_report_module

MAX_DATASET_EXAMPLES = 6


def build_dataset_context(
    dataset: Dataset, video_directory: epath.PathLike | None
) -> dict[str, Any]:
    """Returns the context of `dataset.html`.

    It has statistics of every split, and distributions and examples of one: `train` if it exists,
    or else the first split.

    Args:
        dataset: The dataset.
        video_directory: The videos for thumbnails, or None for the dataset's own directory.
    """
    main_split_name = "train" if "train" in dataset.split_names else dataset.split_names[0]
    statistics_by_split = {}
    context: dict[str, Any] = {}
    for split in map(dataset.split, dataset.split_names):
        report_module = get_report_module(dataset.metadata.task, split.labels)
        tokenized_texts = [tokenize_words(label.text) for label in split.labels]
        statistics_by_split[split.name] = _format_statistics(split, tokenized_texts, report_module)
        if split.name == main_split_name:
            context = _build_distributions(split, tokenized_texts, report_module)
            context["examples"] = _build_examples(split, report_module)
    add_thumbnail_strips(context["examples"], dataset, video_directory)
    return context | {
        "name": dataset.path.name,
        "metadata": dataset.metadata,
        "statistics_by_split": statistics_by_split,
        "main_split_name": main_split_name,
    }


def _format_statistics(
    split: Split, tokenized_texts: list[list[str]], report_module: Any
) -> dict[str, str]:
    """Returns the cells of the split's row in the table of sizes, by column heading."""
    has_durations = split.duration_seconds.all()
    statistics = {
        "Videos": f"{len(split.video_ids):,}",
        "Hours": f"{split.duration_seconds.sum() / 3600:,.2f}" if has_durations else "–",
        "Labels": f"{len(split.labels):,}",
        "Labels per video": f"{len(split.labels) / len(split.video_ids):.1f}",
        "Words per label": f"{sum(map(len, tokenized_texts)) / len(tokenized_texts):.1f}",
        "Vocabulary": f"{len({word for words in tokenized_texts for word in words}):,}",
    }
    if split.has_ground_truth:
        statistics |= report_module.format_label_statistics(split.labels)
    return statistics


def _build_distributions(
    split: Split, tokenized_texts: list[list[str]], report_module: Any
) -> dict[str, Any]:
    """Returns the bar charts and histograms of `split`: the common ones, then the task's."""
    text_name = split.labels[0].TEXT_COLUMN.capitalize()
    prefixes = (" ".join(words[:2]) for words in tokenized_texts)
    bar_charts = {f"{text_name} prefixes": charts.build_frequency_bars(prefixes)}
    distributions = {
        f"{text_name} length (words)": np.array([len(words) for words in tokenized_texts]),
        "Labels per video": np.bincount(split.video_index),
    }
    if split.duration_seconds.all():
        distributions["Video length (s)"] = split.duration_seconds
    if split.has_ground_truth:
        task_bar_charts, task_distributions = report_module.compute_label_distributions(
            split.labels, tokenized_texts, split.duration_seconds[split.video_index]
        )
        bar_charts |= task_bar_charts
        distributions |= task_distributions
    histograms = {title: charts.build_histogram(values) for title, values in distributions.items()}
    return {"bar_charts": bar_charts, "histograms": histograms}


def _build_examples(split: Split, report_module: Any) -> list[ReportExample]:
    """Returns evenly spaced labels of `split` as examples."""
    examples = []
    for index in charts.select_evenly_spaced(np.arange(len(split.labels)), MAX_DATASET_EXAMPLES):
        label = split.labels[index]
        duration_seconds = split.duration_seconds[split.video_index[index]]
        tracks = [report_module.build_ground_truth_track(label)]
        examples.append(ReportExample(label.video, label.text, duration_seconds, tracks))
    return examples
