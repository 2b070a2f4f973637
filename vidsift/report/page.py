"""Detects whether a directory is a run, a sweep or a dataset, and renders its report."""

from pathlib import Path
from typing import Any

import jinja2
from etils import epath
from markupsafe import Markup

from core_jax.dataset import DATASET_MANIFEST_FILENAME, Dataset
from core_jax.errors import UserError
from core_jax.io import files
from vidsift.metric_headings import format_metric_heading
from vidsift.report.datasets import build_dataset_context
from vidsift.report.runs import build_run_context
from vidsift.report.sweeps import build_sweep_context, has_sweep_results
from vidsift.runs.directory import RunDirectory, to_absolute_path
from vidsift.sharing.directory import require_not_export
from vidsift.task_registry import get_task_title

# Identifies a file as a report, which may be overwritten.
GENERATOR_META_TAG = '<meta name="generator" content="vidsift">'


def report(
    folder: epath.PathLike, out: epath.PathLike | None = None, videos: epath.PathLike | None = None
) -> epath.Path:
    """Writes a report as one HTML file that has no scripts and loads no other resources.

    Args:
        folder: The directory of a run, a sweep or a dataset.
        out: The `.html` file to write. The default is `report.html` in `folder`.
        videos: A directory of videos for the thumbnails. The default is the directory from which
            the dataset was prepared.

    Returns:
        The path of the report.

    Raises:
        UserError: If `folder` is not such a directory, or `out` has another suffix or is an
            existing file that is not a report.
    """
    require_not_export(folder, "a report")
    directory = epath.Path(to_absolute_path(folder))
    output_path = epath.Path(to_absolute_path(out)) if out else directory / "report.html"
    _validate_output_path(output_path)
    page_type, context = _build_page_context(directory, videos)
    template = _create_template_environment().get_template(f"{page_type}.html")
    files.write_text(output_path, template.render({page_type: context}))
    return output_path


def _validate_output_path(path: epath.Path) -> None:
    """Checks that `path` is an HTML file name, and would overwrite at most an earlier report."""
    if path.is_dir():
        return  # `files.write_text` reports this error.
    if path.exists() and not _is_empty_or_report(path):
        raise UserError(f"{path} exists and is not a report. Choose another --out.")
    if path.suffix.lower() not in (".html", ".htm"):
        raise UserError(
            f"--out {path}: a report is an HTML file, so its name must end in .html. "
            "For a PDF, print it from a browser."
        )


def _is_empty_or_report(path: epath.Path) -> bool:
    with path.open("rb") as file:
        first_bytes = file.read(512)
    return not first_bytes or GENERATOR_META_TAG.encode() in first_bytes


def _build_page_context(
    directory: epath.Path, video_directory: epath.PathLike | None
) -> tuple[str, dict[str, Any]]:
    """Returns "sweep", "run" or "dataset" for `directory`, and the context of that template."""
    if has_sweep_results(directory):
        return "sweep", build_sweep_context(Path(directory), video_directory)
    if RunDirectory(directory).has_manifest:
        return "run", build_run_context(RunDirectory(directory), video_directory)
    if (directory / DATASET_MANIFEST_FILENAME).exists():
        return "dataset", build_dataset_context(Dataset(directory), video_directory)
    if not directory.exists():
        raise UserError(f"{directory}: no such directory")
    raise UserError(
        f"{directory} is not a run, a sweep or a dataset. Pass the --workdir of `vidsift train` or "
        "`vidsift sweep`, or the --out of `vidsift prepare`. For a sweep that is still running, "
        "run `vidsift sweep --table` first."
    )


def _create_template_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vidsift.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        generator_meta_tag=Markup(GENERATOR_META_TAG),
        format_metric_heading=format_metric_heading,
        get_task_title=get_task_title,
    )
    environment.filters.update(format_count="{:,}".format, format_decimal="{:.1f}".format)
    return environment
