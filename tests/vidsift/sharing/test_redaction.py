"""Tests of removing local paths and video ids from an export."""

import pytest

from core_jax.errors import UserError
from core_jax.schema import DatasetMetadata, StreamMetadata
from vidsift.sharing.encoders import locate_encoders, remove_encoder_paths
from vidsift.sharing.redaction import PathRedactor, redact_categories


def test_redact_source_replaces_paths_in_strings_and_comments_only(caplog):
    source = """'''Trained on
/cluster/alice/my data/é, see https://example.org/home/page.
'''
DATA = f"/home/alice/{name}/run"  # Was ~/data and gs://alices-bucket/data
RATIO = width /tmp/ 2
FROZEN = ["/video/kernel", "*/tmp/*"]
"""
    expected = """'''Trained on
PATH_REMOVED, see https://example.org/home/page.
'''
DATA = f"PATH_REMOVED{name}/run"  # Was PATH_REMOVED and PATH_REMOVED
RATIO = width /tmp/ 2
FROZEN = ["/video/kernel", "*/tmp/*"]
"""
    redactor = PathRedactor(["/cluster/alice/my data", ""])
    assert redactor.redact_source(source.encode(), "config.py").decode() == expected
    assert "config.py, line 4: a local path" in caplog.text


def test_redact_categories_keeps_indices_of_other_values():
    categories = ["/home/alice/a.mp4", "AB12C.mp4", "https://example.org/watch?v=AB12C", "kitchen"]
    redacted = redact_categories(categories, {"AB12C"}, PathRedactor([]))
    assert redacted == ["<removed 0>", "<removed 1>", "<removed 2>", "kitchen"]


def make_metadata(video_encoder, text_encoder):
    return DatasetMetadata("moments", (StreamMetadata("video", 4, video_encoder),), text_encoder, 4)


def test_local_encoder_is_located_by_directory_name():
    exported = remove_encoder_paths(make_metadata("/home/alice/clip", "owner/bert"))
    assert exported == make_metadata("./clip", "owner/bert")
    assert locate_encoders(exported, ["/bob/clip"]) == make_metadata("/bob/clip", "owner/bert")
    assert locate_encoders(exported, ["/bob/siglip", "owner/clip"]) == exported


def test_remove_encoder_paths_rejects_directories_of_one_name():
    with pytest.raises(UserError, match="not unique"):
        remove_encoder_paths(make_metadata("/video/final", "/text/final"))
