"""Tests for reading and atomically writing text and JSON files."""

import errno

import pytest

from core_jax.errors import UserError
from core_jax.io import files


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_read_jsonl_accepts_unicode_encodings_and_line_endings(tmp_path, encoding, line_ending):
    path = tmp_path / "a.jsonl"
    lines = ['{"q": "café\u2028"}', "", '{"q": 2}', ""]
    path.write_bytes(line_ending.join(lines).encode(encoding))
    assert files.read_jsonl(path) == [{"q": "café\u2028"}, {"q": 2}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a":\n"café"}'.encode("cp1252"), "line 2: not UTF-8"),
        (b'{"a": 1,\n}', "line 1, column 8: not valid JSON"),
        (b'{"a": 1, "a": 2}', "'a' appears twice"),
        (b"[" * 1_000_000, "nested too deeply"),
        (b"1\n2", "one JSON value, found 2"),
    ],
    ids=["encoding", "syntax", "duplicate_key", "depth", "two_values"],
)
def test_read_json_error_names_file_and_cause(tmp_path, content, message):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(UserError, match=f"a.json.*{message}"):
        files.read_json(tmp_path / "a.json")


def test_read_text_refuses_oversized_file(tmp_path):
    with open(tmp_path / "big.csv", "wb") as file:
        file.truncate(files.MAX_TEXT_FILE_BYTES + 1)
    with pytest.raises(UserError, match="limit of 1 GiB"):
        files.read_text(tmp_path / "big.csv")


def test_read_text_refuses_directory(tmp_path):
    with pytest.raises(UserError, match="this is a directory"):
        files.read_text(tmp_path)


def test_write_text_failure_keeps_previous_file(tmp_path):
    path = tmp_path / "new" / "a.json"
    files.write_json(path, {"previous": "é"})
    with pytest.raises(UnicodeEncodeError):
        files.write_text(path, "\ud800")
    assert files.read_json(path) == {"previous": "é"}
    assert list(path.parent.iterdir()) == [path]


def test_use_temporary_path_yields_unique_hidden_siblings(tmp_path):
    path = tmp_path / "a.txt"
    with files.use_temporary_path(path) as first, files.use_temporary_path(path) as second:
        assert first != second
        assert first.parent == tmp_path
        assert first.name.startswith(".")


def test_use_temporary_path_keeps_renamed_file(tmp_path):
    path = tmp_path / "a.txt"
    with files.use_temporary_path(path) as temporary_path:
        temporary_path.write_text("new")
        temporary_path.replace(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "new"


def test_use_temporary_path_deletes_partial_file_on_interrupt(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("previous")
    with pytest.raises(KeyboardInterrupt), files.use_temporary_path(path) as temporary_path:
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "previous"


def test_find_backup_path_returns_lowest_unused_number(tmp_path):
    path = tmp_path / "audit.csv"
    assert files.find_backup_path(path) == tmp_path / "audit.1.csv"
    (tmp_path / "audit.1.csv").touch()
    (tmp_path / "audit.3.csv").touch()
    assert files.find_backup_path(path) == tmp_path / "audit.2.csv"


def test_find_backup_path_numbers_each_prefix_separately(tmp_path):
    (tmp_path / "audit.1.csv").touch()
    backup_path = files.find_backup_path(tmp_path / "audit.csv", "edited-")
    assert backup_path == tmp_path / "audit.edited-1.csv"


def test_add_path_to_os_errors_sets_filename():
    with pytest.raises(OSError) as raised, files.add_path_to_os_errors("a.txt"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert (raised.value.errno, raised.value.filename) == (errno.ENOSPC, "a.txt")


def test_report_corruption_distinguishes_missing_from_damaged(tmp_path):
    path = tmp_path / "a.json"
    with (
        pytest.raises(UserError, match=r"a\.json is missing\. Train again\.$"),
        files.report_corruption(path, "Train again"),
    ):
        files.read_json(path)
    path.write_text("1 2")
    with (
        pytest.raises(UserError, match=r"a\.json is damaged \(expected one .*\)\. Train again\.$"),
        files.report_corruption(path, "Train again"),
    ):
        files.read_json(path)


def test_report_corruption_propagates_permission_error(tmp_path):
    with pytest.raises(PermissionError), files.report_corruption(tmp_path, "Train again"):
        raise PermissionError
