"""A Hugging Face Hub on the loopback interface, which serves local directories as revisions."""

import contextlib
import hashlib
import re
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

from tests.helpers.mock_server import make_json_response, run_mock_server

REPOSITORY = "owner/model"


class MockHub:
    """The repository `REPOSITORY`, whose branch `main` is the last published directory."""

    def __init__(self):
        self.files_by_commit = {}
        self.commits_by_name = {}

    def publish_directory(self, directory, tag=None):
        """Adds a commit with the files of `directory`, and returns its hash."""
        commit = hashlib.sha1(str(len(self.files_by_commit)).encode()).hexdigest()
        paths = [path for path in directory.rglob("*") if path.is_file()]
        files = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
        self.files_by_commit[commit] = files
        self.commits_by_name |= dict.fromkeys((commit, "main", tag), commit)
        return commit

    def handle_request(self, request):
        pattern = rf"(?:/api/models)?/{REPOSITORY}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        match = re.fullmatch(pattern, unquote(urlsplit(request.path).path))
        if not match:
            return make_json_response(404, {}, {"X-Error-Code": "RepoNotFound"})
        operation, revision, filename = match.groups()
        commit = self.commits_by_name.get(revision or "main")
        if not commit:
            return make_json_response(404, {}, {"X-Error-Code": "RevisionNotFound"})
        files = self.files_by_commit[commit]
        etags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if operation == "resolve":
            return 200, {"X-Repo-Commit": commit, "ETag": f'"{etags[filename]}"'}, files[filename]
        if operation == "tree":
            entries = [
                {"type": "file", "path": name, "size": len(files[name]), "oid": etag}
                for name, etag in etags.items()
            ]
            return make_json_response(200, entries)
        return make_json_response(200, {"id": REPOSITORY, "sha": commit})


@contextlib.contextmanager
def run_mock_hub(cache_directory):
    """Yields a `MockHub`, which `huggingface_hub` uses as if `HF_ENDPOINT` named it."""
    hub = MockHub()
    with run_mock_server(hub.handle_request) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("NO_PROXY", "127.0.0.1")
        settings = {
            "ENDPOINT": server.url,
            "HF_HUB_CACHE": str(cache_directory),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        }
        for name, value in settings.items():
            patch.setattr(huggingface_hub.constants, name, value)
        huggingface_hub.close_session()
        try:
            yield hub
        finally:
            huggingface_hub.close_session()
