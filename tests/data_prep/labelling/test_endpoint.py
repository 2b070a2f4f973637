"""Tests of the rate limiter and of the response cache's format. No request is sent."""

import pytest

from data_prep.labelling import endpoint, prompts
from data_prep.labelling.endpoint import ChatEndpoint, RateLimiter
from data_prep.labelling.responses import ChatResponse

# The cache file and the cache keys that the released version wrote for these requests.
RELEASED_CACHE_FILE = (
    '{\n  "text": "dog",\n  "refusal": "",\n  "finish_reason": "stop",\n  "max_tokens": 1024\n}\n'
)
REQUESTS_BY_RELEASED_KEY = {
    "b463ee6a4fe3afac657b1a762acb26599819e26693cf0b691d3c734d3e54d619": (
        prompts.build_label_prompt("moments", 4),
        prompts.build_label_schema("moments", 4, 8),
    ),
    "1e2a222d1b8b44d796e442e5a4998330e9947cf3b37656cfc2f5c926c5c45821": (
        prompts.build_label_prompt("descriptions", 4),
        prompts.build_label_schema("descriptions", 4, 8),
    ),
    "3b3f6046ce652f03b162b6806bf9f80d23a6f8bb83437b3df8d1d3d83b847293": (
        prompts.build_question_prompt("Who?", [], 4),
        prompts.build_answer_schema([], 4),
    ),
    "ae8d015f376cf9fd58182c08887560d2538a29da9727a2197762d59611821317": (
        prompts.build_question_prompt("Who?", ["cat", "dog"], 4),
        prompts.build_answer_schema(["cat", "dog"], 4),
    ),
}
RESPONSE = ChatResponse("dog", refusal="", finish_reason="stop", max_tokens=1024)


def make_offline_endpoint(cache_directory, responses):
    """Returns an endpoint that pops from `responses` instead of sending requests."""
    chat_endpoint = ChatEndpoint("http://localhost/v1", "stub", cache_directory)
    chat_endpoint._post_request = lambda _: responses.pop()
    return chat_endpoint


@pytest.mark.parametrize("cache_key", REQUESTS_BY_RELEASED_KEY)
def test_fetch_response_reads_released_cache(tmp_path, cache_key):
    (tmp_path / f"{cache_key}.json").write_text(RELEASED_CACHE_FILE)
    prompt, schema = REQUESTS_BY_RELEASED_KEY[cache_key]
    assert make_offline_endpoint(tmp_path, []).fetch_response(prompt, b"jpeg", schema) == RESPONSE


def test_fetch_response_writes_released_cache_format(tmp_path):
    make_offline_endpoint(tmp_path, [RESPONSE]).fetch_response("Who?", b"jpeg", None)
    [cache_path] = tmp_path.iterdir()
    assert cache_path.read_text() == RELEASED_CACHE_FILE


def test_fetch_response_caches_text_with_lone_surrogate(tmp_path):
    response = ChatResponse("dog \ud83d", refusal="", finish_reason="stop", max_tokens=1024)
    chat_endpoint = make_offline_endpoint(tmp_path, [response])
    for _ in range(2):
        assert chat_endpoint.fetch_response("Who?", b"jpeg", None) == response


def test_rate_limiter_spaces_requests_evenly(monkeypatch):
    delays = []
    monkeypatch.setattr(endpoint.time, "monotonic", lambda: 100 + sum(delays))
    limiter = RateLimiter(requests_per_minute=30)
    for _ in range(3):
        delays.append(limiter.reserve_slot())
    assert delays == [0, 2, 2]
    simultaneous_delays = [limiter.reserve_slot(), limiter.reserve_slot()]
    assert simultaneous_delays == [2, 4]
