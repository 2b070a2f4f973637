"""Tests for each task's reader, with `--column` options and on the publishers' own files."""

import pytest

from data_prep.label_readers import MOMENT_READER, QA_READER
from tests.helpers.input_files import write_input_file


@pytest.mark.parametrize("query_column", ["step", "event"])
def test_bind_columns_accepts_alternative_and_empty_names(tmp_path, query_column):
    reader = MOMENT_READER.bind_columns({"query": ["step", "event"], "qid": [""]})
    text = f"id,video,start,end,text,{query_column}\n9,a,1,2,x,y"
    [label] = reader.read_annotations(write_input_file(tmp_path / "labels.csv", text)).labels
    assert (label.qid, label.text, label.fields) == (0, "y", {"id": 9, "text": "x"})


@pytest.mark.parametrize(
    ("reader", "filename", "row_count", "invalid_count"),
    [
        (MOMENT_READER, "charades_sta_train.txt", 12408, 4),
        (MOMENT_READER, "activitynet_captions_val_2.json", 17031, 0),
        (MOMENT_READER, "tacos_test.json", 4001, 0),
        (MOMENT_READER, "charades_cd_test_ood.json", 3375, 3),
        (MOMENT_READER, "activitynet_cd_test_iid.json", 3443, 0),
        (MOMENT_READER, "charades_cg_novel_word.json", 695, 0),
        (MOMENT_READER, "qvhighlights_val.jsonl", 1550, 0),
        (QA_READER, "msvd_qa_val.csv", 6415, 0),
        (QA_READER, "next_oe_val.csv", 5343, 0),
        (QA_READER, "activitynet_qa_val_q.json", 18000, 0),
    ],
)
def test_reader_accepts_valid_rows_of_published_file(
    shared, reader, filename, row_count, invalid_count
):
    annotations = reader.read_annotations(shared / "formats" / filename)
    labels = [
        annotations.clip_to_duration(label, annotations.durations.get(label.video))
        for label in annotations.labels
    ]
    assert len({label.qid for label in labels if label}) == row_count - invalid_count
    assert len(annotations.rejected_rows) == invalid_count


def test_qa_reader_merges_published_next_gqa_evidence(shared):
    labels = QA_READER.read_annotations(shared / "formats" / "next_gqa_val.csv").labels
    assert len(labels) == 3358
    assert sum(len(label.evidence) for label in labels) == 3931


def test_qa_reader_resolves_published_tgif_answers(shared):
    labels = QA_READER.read_annotations(shared / "formats" / "tgif_action_test.csv").labels
    assert (len(labels), labels[0].qid, labels[0].answer) == (2274, "ACTION4", "flap wings")
