"""Tests of `vidsift ask --endpoint`, with a mock model that tells dark videos from light ones."""

import json
import re

import numpy as np
import pytest

from core_jax.errors import UserError
from core_jax.io import files
from tests.helpers.gray_videos import write_gray_video
from tests.helpers.mock_server import MockServerPool, make_completion, parse_chat_request
from vidsift.cli import main
from vidsift.scoring import score_files
from vidsift.zero_shot import connect

ANNOTATIONS = (
    "video,qid,question,answer,a0,a1,a2,start,end\n"
    "1,1,how is it,1,light,dark,,2,4\n"
    "2,1,how is it,0,light,dark,blue,0,8\n"
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A current directory with a dark video, a light video and `val.csv`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_gray_video(tmp_path / "videos/video1.mp4", [10] * 8)
    write_gray_video(tmp_path / "videos/video2.mp4", [200] * 8)
    files.write_text("val.csv", ANNOTATIONS)


@pytest.fixture
def servers():
    with MockServerPool() as pool:
        yield pool


@pytest.fixture
def server(servers):
    return servers.start_server(answer_by_brightness)


def answer_by_brightness(request):
    """Answers "dark" or "light", or that option's letter, with frame 2 as the evidence."""
    image, prompt = parse_chat_request(request)
    brightness = "dark" if np.mean(image) < 100 else "light"
    option_match = re.search(rf"^([A-Z])\. {brightness}$", prompt, re.MULTILINE)
    answer = option_match[1] if option_match else brightness
    return make_completion(json.dumps({"answer": answer, "first_frame": 2, "last_frame": 2}))


def run_ask(server, *arguments):
    return main(["ask", *arguments, f"--endpoint={server.url}/v1", "--model=stub", "--frames=4"])


@pytest.mark.parametrize("final_text", ['{"answer": "dark"}', "dark"])
@pytest.mark.parametrize("opening_tag", ["<think>", ""])
def test_ask_ignores_answer_in_reasoning(servers, capsys, opening_tag, final_text):
    text = f'{opening_tag}Perhaps {{"answer": "light"}}.</think>\n{final_text}'
    server = servers.serve_responses(make_completion(text))
    assert run_ask(server, "videos/video1.mp4", "How?", "--json") == 0
    assert json.loads(capsys.readouterr().out)["answer"] == "dark"


def test_ask_sends_only_frames_of_clip(server, tmp_path, capsys):
    write_gray_video(tmp_path / "videos/video3.mp4", [10] * 4 + [200] * 4)
    for clip, answer, window in [(("0", "4"), "dark", [1, 2]), (("4", "8"), "light", [5, 6])]:
        assert run_ask(server, "videos/video3.mp4", "How?", "--json", "--clip", *clip) == 0
        record = json.loads(capsys.readouterr().out)
        assert (record["answer"], record["pred_relevant_windows"]) == (answer, [window])
    header = "video,question,answer,clip_start,clip_end\n"
    files.write_text("clips.csv", header + "3,how,dark,0,4\n3,how,light,4,8\n")
    assert run_ask(server, "videos", "clips.csv", "--out=p.jsonl") == 0
    assert score_files("qa", "clips.csv", "p.jsonl")["accuracy"] == 100


def test_ask_prints_open_ended_answer_with_evidence(server, capsys):
    assert run_ask(server, "videos/video1.mp4", "How is it?") == 0
    assert capsys.readouterr().out == "How is it?\n  dark\n  Seen from 2.0 to 4.0 s\n"


def test_ask_caches_multiple_choice_answer_for_any_option_order(server, capsys):
    assert run_ask(server, "videos/video1.mp4", "How?", "--json", "--options", "light", "dark") == 0
    assert json.loads(capsys.readouterr().out) == {
        "question": "How?",
        "answer": "dark",
        "choice": 1,
        "pred_relevant_windows": [[2, 4]],
        "answers": [["dark", None]],
    }
    model = connect(f"{server.url}/v1", "stub", frames=4)
    [answer] = model.ask(model.encode("videos/video1.mp4"), "How?", ["dark", "light"])
    assert (*answer, answer.choice, answer.evidence[:2]) == ("dark", None, 0, (2, 4))
    assert len(server.requests) == 1


def test_ask_writes_scorable_predictions_with_or_without_video(servers):
    for flags, expected_scores in [([], [100, 100, 62.5]), (["--blind"], [50, 50, 62.5])]:
        server = servers.start_server(answer_by_brightness)
        assert run_ask(server, "videos", "val.csv", "--out=p.jsonl", *flags) == 0
        metrics = score_files("qa", "val.csv", "p.jsonl")
        assert [metrics[name] for name in ("accuracy", "Acc@GQA", "mIoU")] == expected_scores


def test_ask_rerun_repeats_only_failed_requests(servers, capsys):
    files.write_text("val.csv", ANNOTATIONS + "3,1,how is it,0,light,dark,,,\n")
    is_failing = True

    def handle_request(request):
        if is_failing and b"blue" in request.body:
            return 400, {}, b"no"
        return answer_by_brightness(request)

    server = servers.start_server(handle_request)
    assert run_ask(server, "videos", "val.csv", "--out=p.jsonl") == 1
    output = capsys.readouterr().out
    assert "1 of 3 questions" in output
    assert "request failed: 1" in output
    assert "no video: 1" in output
    is_failing = False
    assert run_ask(server, "videos", "val.csv", "--out=p.jsonl") == 0
    assert len(server.requests) == 3
    assert score_files("qa", "val.csv", "p.jsonl")["missing"] == 1


def test_ask_preserves_edited_output(server):
    assert run_ask(server, "videos", "val.csv", "--out=p.jsonl") == 0
    files.write_text("p.jsonl", "edited")
    assert run_ask(server, "videos", "val.csv", "--out=p.jsonl") == 1
    assert files.read_text("p.jsonl") == "edited"


def test_ask_writes_submission_for_file_without_answers(server):
    files.write_text("test.csv", "video,qid,question,a0,a1\n1,1,how,light,dark\n2,1,how,light,dark")
    assert run_ask(server, "videos", "test.csv", "--out=p.jsonl") == 0
    assert files.read_json("p.json") == {"1_1": {"prediction": 1}, "2_1": {"prediction": 0}}
    assert files.read_json("p.ground.json") == {"1_1": [2, 4], "2_1": [2, 4]}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["videos/video1.mp4", "how", "--run=r"], "--run does not go with --endpoint"),
        (["videos/video1.mp4", "how", "--out=p.jsonl"], "go with a directory"),
        (["videos/video1.mp4", "how", "--options", "one"], "from 2 to"),
        (["videos/video1.mp4", " "], "is empty"),
        (["nowhere.mp4", "how"], "nowhere.mp4"),
        (["videos", "val.csv"], "--out FILE.jsonl"),
        (["videos", "other.csv", "--out=p.jsonl"], "such as: a\n  The names there are such as: v"),
    ],
)
def test_ask_rejects_invalid_arguments_before_any_request(
    server, capsys, arguments, expected_message
):
    files.write_text("other.csv", "video,question,answer\na,who,man")
    assert run_ask(server, *arguments) == 1
    assert expected_message in capsys.readouterr().err
    assert not server.requests


def test_zero_shot_model_raises_on_refusal(servers):
    server = servers.serve_responses(make_completion("Sorry, I cannot."))
    model = connect(server.url, "stub", frames=2)
    with pytest.raises(UserError, match="no answer to 'How': refused"):
        model.ask(model.encode("videos/video1.mp4"), "How")
