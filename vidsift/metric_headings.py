"""The display names of metrics in sweep tables and reports."""

NON_SCORE_METRICS = ("count", "missing", "seen_in_training")
METRIC_HEADINGS = {
    "accuracy": "Accuracy",
    "yes_no": "Yes/No",
    "others": "Others",
    "mean": "Avg.",
    "acc_dagger_yes": "Yes Acc†",
    "acc_dagger_no": "No Acc†",
    "HL-min-VeryGood-mAP": "HL mAP",
    "HL-min-VeryGood-Hit1": "HL Hit@1",
    "removed": "Removed",
    "parameters": "Params",
    "flops_per_label": "FLOPs",
    "training_seconds": "Train time",
}


def format_metric_heading(metric: str) -> str:
    """Returns the display name of `metric`. That of `domain/NAME` is `NAME`."""
    return METRIC_HEADINGS.get(metric, metric.removeprefix("domain/"))
