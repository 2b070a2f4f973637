"""Tests for parsing times."""

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from core_jax.io.timestamps import AmbiguousTimeError, detect_decimal_mark, parse_seconds


@pytest.mark.parametrize(
    "text",
    [
        "83.5",
        "83,5",
        " 83.5 s",
        "83.5sec",
        "01:23.5",
        "1:23,5",
        "0:01:23,500",
        "8.35E1",
        "８３．５",
    ],
)
def test_parse_seconds_accepts_each_notation(text):
    assert parse_seconds(text) == 83.5


@pytest.mark.parametrize("text", ["1,234.5", "1.234,5", "1 234,5", "1\xa0234,5", "1'234.5"])
def test_parse_seconds_accepts_thousands_separators(text):
    assert parse_seconds(text) == 1234.5


@pytest.mark.parametrize("text", ["", "nan", "inf", "1e999", "1:75", "1:2:3:4", "1_0", "5 ms", "s"])
def test_parse_seconds_refuses_invalid_text(text):
    with pytest.raises(ValueError, match="not a time"):
        parse_seconds(text)


@pytest.mark.parametrize(("text", "other_cells"), [("1,234", ["2,5", "a, b"]), ("1.234", ["7"])])
def test_parse_seconds_reads_three_decimals_with_detected_mark(text, other_cells):
    assert parse_seconds(text, detect_decimal_mark([text, *other_cells])) == 1.234


@pytest.mark.parametrize(
    ("text", "other_cells"), [("1,234", []), ("1.234", ["2,5"]), ("1,234", ["2,5", "2.5"])]
)
def test_parse_seconds_refuses_three_decimals_with_other_mark(text, other_cells):
    with pytest.raises(AmbiguousTimeError, match="1234 seconds"):
        parse_seconds(text, detect_decimal_mark([text, *other_cells]))


@seed(0)
@given(st.integers(0, 10**8))
def test_parse_seconds_converts_timecode_exactly(total_milliseconds):
    total_seconds, milliseconds = divmod(total_milliseconds, 1000)
    total_minutes, seconds = divmod(total_seconds, 60)
    hours, minutes = divmod(total_minutes, 60)
    timecode = f"{hours}:{minutes:02}:{seconds:02}.{milliseconds:03}"
    assert parse_seconds(timecode) == total_milliseconds / 1000
