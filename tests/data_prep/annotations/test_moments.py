"""Tests for reading moment annotations."""

import pytest

from core_jax.errors import UserError
from core_jax.schema import Moment

EXPECTED_MOMENTS = [
    Moment(0, "00607", "opens the café", ((1.5, 83.5),)),
    Moment(1, "1E234", "sits, then stands", ((0.0, 4.0),)),
]
CONTENT_BY_FILENAME = {
    "sta.txt": "00607 1.5 83.5##opens the café\n\n1E234 0.0 4.0##sits, then stands\n",
    "titled.txt": "Our labels\n00607\t1,5\t01:23.5 ## opens the café\n1E234 0 4##sits, then stands",
    "plain.csv": (
        'video,start,end,query\n00607,1.5,83.5,opens the café\n1E234,0,4,"sits, then stands"'
    ),
    "german.csv": (
        "Sentence;Video ID;Start;End\nopens the café;00607;1,5;1:23,5\nsits, then stands;1E234;0;4"
    ),
    "captions.json": (
        '{"00607": {"timestamps": [[1.5, 83.5]], "sentences": [" opens\\nthe café"]},'
        '"1E234": {"timestamps": [[0, 4]], "sentences": ["sits, then stands"], "news": []}}'
    ),
    "tacos.json": (
        '{"00607": {"timestamps": [[3, 167]], "sentences": ["opens the café"], "fps": 2,'
        '"num_frames": 200}, "1E234": {"timestamps": [[0, 40]], "sentences": ["sits, then stands"],'
        '"fps": 10, "num_frames": 50}}'
    ),
    "records.txt": (
        '{"VID": "00607", "Query": "opens the café", "relevant_windows": [[1.5, 83.5]]}\n'
        '{"video": "1E234", "query": "sits, then stands", "start": "0", "end": 4}'
    ),
}


@pytest.mark.parametrize("filename", CONTENT_BY_FILENAME)
def test_read_moments_gives_same_labels_for_every_layout(moment_reader, filename):
    annotations = moment_reader(CONTENT_BY_FILENAME[filename], filename)
    assert annotations.labels == EXPECTED_MOMENTS
    assert not annotations.rejected_rows
    expected_durations = {"00607": 100, "1E234": 5} if filename == "tacos.json" else {}
    assert annotations.durations == expected_durations


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('video,start,end,query\na,1,"1,234",q', "line 2: '1,234' could mean"),
        (
            '[{"video": "a", "question": "q", "answer": "b"}]',
            "no column query.*video, question, answer.*--column query=NAME",
        ),
        ('{"a": {"timestamps": [[0, 1]]}}', "entry a: expected the lists"),
        ('[{"video": "a"}, 3]', "item 2: expected a JSON object"),
        ("video,query,Start (%),End (%)\na,q,10,20", r"no column start.*Start \(%\)"),
    ],
)
def test_read_moments_refuses_invalid_file(moment_reader, text, message):
    with pytest.raises(UserError, match=message):
        moment_reader(text)


def test_read_moments_requires_column_option_for_fractional_times(moment_reader):
    text = "video,query,start,end\na,q,0.1,0.5\nb,q,0.2,0.9\nc,q,0,1"
    with pytest.raises(UserError, match=r"fractions.*--column end=end"):
        moment_reader(text)
    assert len(moment_reader(text, overrides={"end": ["end"]}).labels) == 3
