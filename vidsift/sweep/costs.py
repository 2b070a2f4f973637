"""The size and the training time of a run, as sweep tables and reports show them."""

from vidsift.runs.directory import RunDirectory

# The keys of a run's costs in `table.csv` and `results.json`.
COST_METRICS = ("parameters", "flops_per_label", "training_seconds")
SI_PREFIXES = ("", "k", "M", "G", "T", "P")


def read_cost_metrics(run: RunDirectory) -> dict[str, float]:
    """Returns each of `COST_METRICS` that `run` recorded. An older run recorded none."""
    cost = run.read_cost()
    values = (cost.parameter_count, cost.flops_per_label, cost.training_seconds)
    return {metric: value for metric, value in zip(COST_METRICS, values) if value is not None}


def format_cost(metric: str, value: float) -> str:
    """Returns the `value` of a cost `metric`, as in "1.25M" for a count or "4.5 min" for a time."""
    if metric == "training_seconds":
        return _format_duration(value)
    mantissa = float(f"{value:.3g}")
    prefix_index = 0
    while mantissa >= 1000 and prefix_index < len(SI_PREFIXES) - 1:
        mantissa /= 1000
        prefix_index += 1
    if not prefix_index:
        return f"{value:.0f}"
    return f"{mantissa:#.3g}".removesuffix(".") + SI_PREFIXES[prefix_index]


def _format_duration(seconds: float) -> str:
    """Returns `seconds` in the largest of seconds, minutes and hours that gives at least 2."""
    for unit, unit_seconds in (("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.1f} s"
