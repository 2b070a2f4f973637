"""Tests for mapping the columns of a file to the fields of records."""

import pytest

from core_jax.errors import UserError
from core_jax.io.records import parse_records, parse_table_records

COLUMNS = {"video": ["video_id"], "text": []}


@pytest.mark.parametrize(
    "text",
    [
        "Text,Video ID,note\na dog,00607,new",
        '{"Text": "a dog", "video_id": "00607", "note": "new"}',
        '[{"text": "a dog", "video": "00607", "note": "new"}]',
    ],
)
def test_parse_records_maps_aliases_in_tables_and_json(text):
    [record] = parse_records(text, "t.txt", COLUMNS)
    assert record.fields == {"video": "00607", "text": "a dog"}
    assert record.unmapped_fields == {"note": "new"}


def test_parse_table_records_numbers_physical_lines():
    text = 'Title\n\nvideo,text\n-,-\na,"two\nlines"\n\nvideo,text\nb\n'
    records = parse_table_records(text, "t.csv", COLUMNS)
    assert [record.line_number for record in records] == [5, 9]
    assert [record.fields["text"] for record in records] == ["two\nlines", ""]
    assert records[1].source_location == "t.csv, line 9"


def test_parse_table_records_reads_absent_optional_column_as_empty():
    [record] = parse_table_records("video,text\na,b", "t.csv", COLUMNS, {"note": []})
    assert record.fields["note"] == ""
    assert record["note"] is None


def test_parse_table_records_assumes_decimal_comma_with_semicolons():
    [record] = parse_table_records("video;Start (s)\na;1,234\n", "t.csv", {"start": []})
    assert record.parse_seconds(record["start"]) == 1.234


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("video,text,Text\n", "line 1: two columns are called 'text'"),
        ("Title\nvideo,words\n", "columns: text. The nearest has 'video, words'"),
        ('{"video": "a"}', "line 1: no key text"),
    ],
)
def test_parse_records_refuses_repeated_or_missing_column(text, message):
    with pytest.raises(UserError, match=f"t.csv.*{message}"):
        parse_records(text, "t.csv", COLUMNS)
