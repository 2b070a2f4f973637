"""Tests of `vidsift label`, with a mock chat endpoint on the loopback interface."""

import contextlib
import errno
import json
import os
import select
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from core_jax.io import files
from core_jax.io.records import read_records
from data_prep.labelling.endpoint import ChatEndpoint
from tests.helpers.gray_videos import write_gray_video
from tests.helpers.mock_server import (
    MockServerPool,
    make_completion,
    make_json_response,
    parse_chat_request,
)
from vidsift.cli import main

API_KEY = "sk-made-up-for-this-test"
# Relative to each test's own current directory.
VIDEO_DIRECTORY = Path("videos")
CACHE_DIRECTORY = Path("label-replies")
OUTPUT_PATH = Path("moments.jsonl")


def format_events(*events):
    """Returns the JSON for events that are each (sentence, first frame, last frame)."""
    keys = ("sentence", "first_frame", "last_frame")
    return json.dumps({"events": [dict(zip(keys, event)) for event in events]})


def make_error_response(status_code, message, code=None, headers=None):
    return make_json_response(status_code, {"error": {"message": message, "code": code}}, headers)


REASONING_EVENTS = format_events(("A cat naps.", 1, 1))
FINAL_EVENTS = format_events(("A dog runs.", 2, 3))
VALID_RESPONSE = make_completion(FINAL_EVENTS)
GEMINI_BLOCKED_RESPONSE = make_json_response(
    200, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}
)
GEMINI_INVALID_KEY_RESPONSE = make_json_response(
    400, [{"error": {"code": 400, "message": "API key not valid.", "status": "INVALID_ARGUMENT"}}]
)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A current directory with two 8-second videos, `a` and `b`."""
    monkeypatch.chdir(tmp_path)
    write_gray_video(VIDEO_DIRECTORY / "a.mp4", [0] * 8)
    write_gray_video(VIDEO_DIRECTORY / "b.mp4", [100] * 8)


@pytest.fixture
def eight_videos(working_directory):
    """The videos `a` to `h`, with the gray levels 0, 20, ..., 140."""
    for index, name in enumerate("abcdefgh"):
        write_gray_video(VIDEO_DIRECTORY / f"{name}.mp4", [20 * index])


@pytest.fixture
def servers():
    with MockServerPool() as pool:
        yield pool


def build_arguments(server, output_path=OUTPUT_PATH, worker_count=1):
    return [
        "label",
        str(VIDEO_DIRECTORY),
        f"--out={output_path}",
        f"--endpoint={server.url}/v1",
        "--model=stub",
        "--frames=4",
        f"--workers={worker_count}",
    ]


def run_label(server, *flags, **options):
    """Runs the command, and returns its exit code. `options` are those of `build_arguments`."""
    return main([*build_arguments(server, **options), *flags])


def read_labeled_video_ids():
    return [row["vid"] for row in files.read_jsonl(OUTPUT_PATH)]


def test_label_converts_frame_ranges_to_seconds(servers):
    events = format_events(("A dog runs.", 1, 1), ("A dog runs.", "4", 4.0), ("A cat naps.", 2, 3))
    server = servers.serve_responses(make_completion(f"Sure!\n```json\n{events}\n```"))
    assert run_label(server) == 0
    video = {"vid": "a", "duration": 8}
    assert files.read_jsonl(OUTPUT_PATH)[:2] == [
        {"qid": "a#0", "query": "A dog runs.", "relevant_windows": [[0, 2], [6, 8]], **video},
        {"qid": "a#1", "query": "A cat naps.", "relevant_windows": [[2, 6]], **video},
    ]


def test_label_writes_descriptions_as_table(servers):
    server = servers.serve_responses(make_completion('{"description": "A dog runs,\\nand barks."}'))
    assert run_label(server, "--kind=descriptions", output_path="d.csv") == 0
    rows = read_records("d.csv", {"video": (), "description": ()})
    assert [(row["video"], row["description"]) for row in rows] == [
        ("a", "A dog runs, and barks."),
        ("b", "A dog runs, and barks."),
    ]


@pytest.mark.parametrize(
    ("response", "category"),
    [
        (make_completion(None, refusal="No."), "refused"),
        (make_completion("I’m sorry, I can't help with that."), "refused"),
        (make_completion("", "content_filter"), "refused"),
        (GEMINI_BLOCKED_RESPONSE, "refused"),
        (make_completion('{"events": [{"sent', "length"), "cut off"),
        (make_completion(f"<think>{REASONING_EVENTS}", "length"), "cut off"),
        (make_completion(f"<think>{REASONING_EVENTS}"), "malformed reply"),
        (make_completion(f"<think>{REASONING_EVENTS}</think>"), "malformed reply"),
        (make_completion("A dog."), "malformed reply"),
        (make_completion('{"events": 3}'), "malformed reply"),
        (make_completion(format_events()), "no events"),
        (make_completion(format_events(("A dog runs.", 1.5, 2))), "malformed event"),
        (make_completion(format_events(("A dog runs.", 3, 2))), "impossible range"),
        (make_completion(format_events(("A dog runs.", 0, 2))), "impossible range"),
        (make_completion(format_events(("A dog runs.", 2, 5))), "impossible range"),
    ],
)
def test_label_reports_invalid_response_without_requesting_it_again(
    servers, capsys, caplog, response, category
):
    server = servers.serve_responses(response, VALID_RESPONSE)
    assert run_label(server) == 0
    assert run_label(server) == 0
    assert f"{category}: 1" in capsys.readouterr().out
    assert f"a: {category}" in caplog.text
    assert read_labeled_video_ids() == ["b"]
    assert len(server.requests) == 2


def test_label_repeats_only_truncated_requests_with_higher_limit(servers):
    server = servers.serve_responses(make_completion("{", "length"), VALID_RESPONSE)
    assert run_label(server, "--max-tokens=10") == 0
    assert run_label(server, "--max-tokens=20") == 0
    assert [json.loads(request.body)["max_tokens"] for request in server.requests] == [10, 10, 20]
    assert read_labeled_video_ids() == ["a", "b"]


@pytest.mark.parametrize("failure", [(500, {}, b"oops"), (200, {}, b"<html>"), (429, {}, b"")])
def test_label_rerun_repeats_only_failed_requests(servers, failure):
    server = servers.serve_responses(VALID_RESPONSE, failure, VALID_RESPONSE)
    assert run_label(server, "--retries=0") == 1
    assert run_label(server) == 0
    assert len(server.requests) == 3
    assert read_labeled_video_ids() == ["a", "b"]


def test_label_retries_after_rate_limit(servers):
    server = servers.serve_responses((429, {"Retry-After": 0.01}, b""), VALID_RESPONSE)
    assert run_label(server) == 0
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    "content",
    [
        f"<think>Perhaps {REASONING_EVENTS}? No.</think>\n\n{FINAL_EVENTS}",
        f"Perhaps {REASONING_EVENTS}? No.\n</think>\n\n{FINAL_EVENTS}",
        f"[THINK]{REASONING_EVENTS}[/THINK]{FINAL_EVENTS}",
        [
            {"type": "thinking", "thinking": [{"type": "text", "text": REASONING_EVENTS}]},
            {"type": "text", "text": FINAL_EVENTS},
        ],
    ],
    ids=["both_tags", "closing_tag_only", "magistral_tags", "content_parts"],
)
def test_label_ignores_events_in_reasoning(servers, content):
    assert run_label(servers.serve_responses(make_completion(content))) == 0
    moments = [(row["query"], row["relevant_windows"]) for row in files.read_jsonl(OUTPUT_PATH)]
    assert moments == [("A dog runs.", [[2, 6]])] * 2


@pytest.mark.parametrize(
    ("quota_period", "retry_delay", "expected_delays"),
    [("Minute", "36.5s", [36.5]), ("Minute", "600s", []), ("Day", "36s", [])],
)
def test_label_waits_for_gemini_retry_delay(
    servers, monkeypatch, quota_period, retry_delay, expected_delays
):
    violation = {"quotaId": f"GenerateRequestsPer{quota_period}PerProjectPerModel-FreeTier"}
    details = [
        {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [violation]},
        {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": retry_delay},
    ]
    message = "You exceeded your current quota, please check your plan and billing details."
    payload = [{"error": {"code": 429, "message": message, "details": details}}]
    delays = []
    monkeypatch.setattr(
        ChatEndpoint, "_sleep_unless_stopped", lambda _, seconds: delays.append(seconds)
    )
    exit_code = run_label(servers.serve_responses(make_json_response(429, payload), VALID_RESPONSE))
    assert [seconds for seconds in delays if seconds] == expected_delays
    assert (exit_code == 0) == bool(expected_delays)


def test_label_sends_requests_concurrently(servers):
    barrier = threading.Barrier(2, timeout=30)

    def wait_for_both_requests(_):
        barrier.wait()
        return VALID_RESPONSE

    server = servers.start_server(wait_for_both_requests)
    assert run_label(server, "--retries=0", worker_count=2) == 0


def test_label_skips_unreadable_video(servers, caplog):
    (VIDEO_DIRECTORY / "a.mp4").write_text("not a video")
    assert run_label(servers.serve_responses(VALID_RESPONSE)) == 0
    assert "a: unreadable video" in caplog.text


def test_label_redacts_echoed_key(servers, monkeypatch, capsys, caplog):
    monkeypatch.setenv("STUB_KEY", API_KEY)
    server = servers.serve_responses(
        make_completion(f"Your key is {API_KEY}"), (401, {}, f"bad: {API_KEY}".encode())
    )
    assert run_label(server, "--key-variable=STUB_KEY") == 1
    assert server.requests[0].headers["Authorization"] == f"Bearer {API_KEY}"
    output = "".join(capsys.readouterr()) + caplog.text
    assert "401" in output
    assert API_KEY not in output
    assert not any(API_KEY in path.read_text() for path in CACHE_DIRECTORY.iterdir())


def test_label_withholds_openai_key_from_other_host(servers, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    server = servers.serve_responses(VALID_RESPONSE)
    assert run_label(server) == 0
    assert API_KEY not in str(server.requests[0].headers)


def test_label_sends_other_host_only_named_key(servers, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", f"secret-{name}")
    headers = "X-Gateway: secret\nAuthorization: Bearer secret\nUser-Agent: secret"
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", headers)
    monkeypatch.setenv("STUB_KEY", API_KEY)
    server = servers.serve_responses(VALID_RESPONSE)
    assert run_label(server, "--key-variable=STUB_KEY") == 0
    assert "secret" not in str(server.requests[0].headers)
    assert server.requests[0].headers["Authorization"] == f"Bearer {API_KEY}"
    assert os.environ["OPENAI_ORG_ID"] == "secret-ORG_ID"


def test_label_ignores_redirect_and_proxy_for_local_endpoint(servers, monkeypatch):
    other_server = servers.serve_responses(VALID_RESPONSE)
    for name in ("HTTP_PROXY", "http_proxy", "OPENAI_BASE_URL"):
        monkeypatch.setenv(name, other_server.url)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    server = servers.serve_responses((307, {"Location": other_server.url}, b""))
    assert run_label(server) == 1
    assert server.requests
    assert not other_server.requests


def test_label_preserves_edited_output(servers, capsys):
    server = servers.serve_responses(VALID_RESPONSE)
    assert run_label(server) == 0
    OUTPUT_PATH.write_text("my corrections")
    assert run_label(server) == 1
    assert "was edited" in capsys.readouterr().err
    assert OUTPUT_PATH.read_text() == "my corrections"


def test_label_preserves_output_edited_during_run(servers, tmp_path):
    def edit_output(_):
        OUTPUT_PATH.write_text("my corrections")
        return VALID_RESPONSE

    assert run_label(servers.start_server(edit_output)) == 1
    assert OUTPUT_PATH.read_text() == "my corrections"
    assert not list(tmp_path.glob(".*.partial"))


def test_label_switches_rejected_token_limit_parameter(servers):
    rejection = make_error_response(
        400,
        "Unsupported parameter: 'max_tokens' is not supported with this model. "
        "Use 'max_completion_tokens' instead.",
    )
    server = servers.start_server(
        lambda request: rejection if b'"max_tokens"' in request.body else VALID_RESPONSE
    )
    assert run_label(server, "--max-tokens=99", "--retries=0") == 0
    limits = [json.loads(request.body).get("max_completion_tokens") for request in server.requests]
    assert limits == [None, 99, 99]


def assert_run_stops(server, capsys, expected_message, expected_hint, expected_request_count):
    assert run_label(server) == 1
    error_line = capsys.readouterr().err.splitlines()[-1]
    assert expected_message in error_line
    assert expected_hint in error_line
    assert ("--no-schema" in error_line) == (expected_hint == "--no-schema")
    assert len(server.requests) == expected_request_count


@pytest.mark.parametrize(
    ("status_code", "message", "options", "expected_hint", "expected_request_count"),
    [
        (429, "Quota exceeded", {"code": "insufficient_quota"}, "billing", 1),
        (400, "Your credit balance is too low", {}, "billing", 1),
        (402, "Pay first", {}, "billing", 1),
        (429, "Slow down", {"headers": {"Retry-After": 3600}}, "--per-minute", 1),
        (403, "No access", {}, "--key-variable", 2),
        (400, "Invalid model: stub", {}, "--model", 2),
        (400, "response_format is unsupported", {}, "--no-schema", 2),
        (400, "max_tokens is too large", {}, "--max-tokens", 2),
        (400, "The maximum context length is 9", {}, "--frames", 4),
        (400, "Clé refusée", {}, "blank image fails too", 4),
    ],
)
def test_label_stops_on_error_that_affects_every_video(
    eight_videos,
    servers,
    capsys,
    status_code,
    message,
    options,
    expected_hint,
    expected_request_count,
):
    server = servers.serve_responses(make_error_response(status_code, message, **options))
    assert_run_stops(server, capsys, message, expected_hint, expected_request_count)


def test_label_stops_on_invalid_gemini_key(eight_videos, servers, capsys):
    server = servers.serve_responses(GEMINI_INVALID_KEY_RESPONSE)
    assert_run_stops(server, capsys, "API key not valid", "--key-variable", 1)


def test_label_stops_if_endpoint_returns_html(eight_videos, servers, capsys):
    server = servers.serve_responses((200, {}, b"<html>Welcome"))
    assert_run_stops(server, capsys, "Welcome", "--endpoint", 4)


@pytest.mark.parametrize(
    "failure",
    [
        make_error_response(400, "Bad image"),
        make_error_response(403, "Flagged"),
        (200, {"Content-Length": 9}, b""),
    ],
)
def test_label_continues_after_consecutive_video_specific_failures(eight_videos, servers, failure):
    def reject_first_four_videos(request):
        image, _ = parse_chat_request(request)
        return failure if image.getpixel((200, 150)) < 70 else VALID_RESPONSE

    assert run_label(servers.start_server(reject_first_four_videos), "--retries=0") == 1
    assert read_labeled_video_ids() == list("efgh")


def test_label_rejects_concurrent_run_with_same_output(servers, capsys):
    exit_codes = []
    second_server = servers.serve_responses(VALID_RESPONSE)

    def run_second_command(_):
        exit_codes.append(run_label(second_server))
        return VALID_RESPONSE

    assert run_label(servers.start_server(run_second_command)) == 0
    assert exit_codes == [1, 1]
    assert not second_server.requests
    assert "another label is writing" in capsys.readouterr().err


def test_label_sends_one_request_for_duplicate_videos(servers):
    (VIDEO_DIRECTORY / "a.mp4").copy(VIDEO_DIRECTORY / "b.mp4")
    barrier = threading.Barrier(2, timeout=0.3)

    def wait_for_second_request(_):
        with contextlib.suppress(threading.BrokenBarrierError):
            barrier.wait()
        return VALID_RESPONSE

    server = servers.start_server(wait_for_second_request)
    assert run_label(server, worker_count=2) == 0
    assert len(server.requests) == 1


@pytest.mark.parametrize("interrupt_twice", [False, True])
def test_label_saves_pending_response_unless_interrupted_twice(servers, interrupt_twice):
    request_received = threading.Event()
    response_released = threading.Event()

    def delay_response(_):
        request_received.set()
        response_released.wait()
        return VALID_RESPONSE

    server = servers.start_server(delay_response)
    # A test run in the background inherits an ignored SIGINT, so restore the default handler.
    program = (
        "import signal, sys; from vidsift.cli import main; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); sys.exit(main())"
    )
    command = [sys.executable, "-c", program, *build_arguments(server)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert request_received.wait(60)
            process.send_signal(signal.SIGINT)
            assert select.select([process.stderr], [], [], 30)[0]
            assert "Waiting" in process.stderr.readline()
            if interrupt_twice:
                process.send_signal(signal.SIGINT)
            else:
                response_released.set()
            assert process.wait(30) == 130
            assert process.stderr.read() == "vidsift: interrupted\n"
        finally:
            response_released.set()
            process.kill()
    assert len(server.requests) == 1
    assert len(list(CACHE_DIRECTORY.glob("*.json"))) == (0 if interrupt_twice else 1)


@pytest.mark.parametrize(
    "content",
    [
        '{"text": "{',
        "[]",
        '{"text": 1}',
        '{"text": null, "refusal": "", "finish_reason": "stop", "max_tokens": 1024}',
    ],
)
def test_label_replaces_corrupt_cached_response(servers, caplog, content):
    server = servers.serve_responses(VALID_RESPONSE)
    assert run_label(server) == 0
    cache_path = next(CACHE_DIRECTORY.glob("*.json"))
    cache_path.write_text(content)
    assert run_label(server) == 0
    assert f"{cache_path} is damaged" in caplog.text
    assert len(server.requests) == 3


def test_label_resumes_after_failing_to_write_checksum_marker(servers, monkeypatch):
    server = servers.serve_responses(VALID_RESPONSE)
    original_write_text = files.write_text

    def fail_on_marker(path, text):
        if path.suffix == ".receipt":
            raise OSError(errno.ENOSPC, "No space left on device")
        original_write_text(path, text)

    with monkeypatch.context() as patch:
        patch.setattr(files, "write_text", fail_on_marker)
        assert run_label(server) == 1
    assert run_label(server) == 0
    assert len(server.requests) == 2


def test_label_stops_on_full_disk(eight_videos, servers, monkeypatch, capsys):
    def raise_disk_full(path, _):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    monkeypatch.setattr(files, "write_text", raise_disk_full)
    server = servers.serve_responses(VALID_RESPONSE)
    assert run_label(server) == 1
    assert ".json: No space left on device. Free disk space" in capsys.readouterr().err
    assert len(server.requests) == 1
