"""Tests of reading a harvest's input lists."""

from data_prep.harvest.url_lists import read_keyword_sources


def test_read_keyword_sources_builds_one_search_per_distinct_keyword(tmp_path):
    (tmp_path / "keywords.txt").write_text("making tea\nmaking tea\n")
    [source] = read_keyword_sources(tmp_path / "keywords.txt", "ytsearch", 7)
    assert source.url == "ytsearch7:making tea"
