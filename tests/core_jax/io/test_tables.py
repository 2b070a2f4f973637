"""Tests for splitting delimited tables and writing CSV."""

import csv
import io
import unicodedata

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from core_jax.errors import UserError
from core_jax.io.files import read_text
from core_jax.io.tables import split_table, write_table

COLUMNS = {"video": ["video_id"], "text": []}
VIDEO_IDS = st.sampled_from(["00607", "1E234", "-x", "NA"])
TEXTS = st.text(st.sampled_from("ab0 ,;|\t\n\"'=+-@é量👩")).map(str.strip)
ROWS = st.lists(st.tuples(VIDEO_IDS, TEXTS), max_size=5)


def read_rows(path):
    return [tuple(cells) for _, cells in split_table(read_text(path), path, COLUMNS).rows]


@seed(0)
@settings(deadline=None)
@given(
    rows=ROWS,
    delimiter=st.sampled_from(",;\t|"),
    line_ending=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    title_rows=st.sampled_from([[], [["Labels; by video, 2024"], []], [["sep=;"]]]),
    header=st.sampled_from([["video", "text"], ["Video ID", " TEXT "]]),
    empty_rows=st.sampled_from([[], [[]], [["", ""]]]),
)
def test_split_table_reads_every_dialect_identically(
    tmp_path_factory, rows, delimiter, line_ending, encoding, title_rows, header, empty_rows
):
    rows = [(video, text.lstrip("' \t\n")) for video, text in rows]
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator=line_ending)
    writer.writerows([*title_rows, header])
    for row in rows:
        writer.writerows([row, *empty_rows])
    path = tmp_path_factory.getbasetemp() / "dialect.csv"
    path.write_bytes(unicodedata.normalize("NFD", buffer.getvalue()).encode(encoding))
    assert read_rows(path) == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("video,text\na,b\na,one, two\n", "line 3: 3 cells under a header of 2"),
        ('video,text\na,"never closed\nb,c\n', "line 2: a double quote"),
        ("\n\n", "empty"),
        ("video,text\na," + "x" * 200_000, "line 2: .* too long"),
    ],
    ids=["extra_cell", "open_quote", "empty_file", "long_cell"],
)
def test_split_table_error_names_file_and_cause(text, message):
    with pytest.raises(UserError, match=f"t.csv.*{message}"):
        split_table(text, "t.csv", COLUMNS)


@seed(0)
@settings(deadline=None)
@given(ROWS)
def test_write_table_escapes_formulas_reversibly(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    write_table(path, ["video", "text"], rows)
    assert read_rows(path) == rows
    with open(path, encoding="utf-8-sig", newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    # Only a signed number may start like a formula, and `TEXTS` has no digit but 0.
    assert all(float(cell) == 0 for cell in cells if cell.startswith(("=", "+", "-", "@")))


def test_write_table_does_not_escape_negative_number(tmp_path):
    write_table(tmp_path / "a.csv", ["a", "b"], [[-1.5e-7, None]])
    assert (tmp_path / "a.csv").read_text("utf-8") == "a,b\n-1.5e-07,\n"


def test_write_table_adds_byte_order_mark_for_non_ascii_text(tmp_path):
    write_table(tmp_path / "a.csv", ["a"], [["=é"]])
    assert (tmp_path / "a.csv").read_text("utf-8") == "\ufeffa\n'=é\n"
