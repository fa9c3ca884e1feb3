"""The Hub's own client, against a server on loopback that may be down."""

import http.server
import threading

import pytest
from huggingface_hub import constants

import farm
from farm.model.source import Source

FIRST, SECOND = "a" * 40, "b" * 40
URI = "hf://owner/repo/model.onnx"


class Hub(http.server.BaseHTTPRequestHandler):
    """The file's content is its commit. `server.statuses` are those of the next answers."""

    def do_HEAD(self):
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
        self.send_header("X-Repo-Commit", self.server.head)
        self.send_header("ETag", self.server.head)
        self.send_header("X-Error-Code", getattr(self.server, "error_code", ""))
        self.send_header("Content-Length", "40")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.head.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The first commit is in the cache, and the branch has moved on."""
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        server.head, server.statuses = FIRST, []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        try:
            assert content(URI) == FIRST
            server.head = SECOND
            yield server
        finally:
            server.shutdown()


def content(uri):
    return Source.find(uri).path.read_text()


def stop(hub):
    hub.shutdown()
    hub.server_close()


@pytest.mark.parametrize("status", [None, 401, 503])
def test_a_branch_that_cannot_be_looked_up_is_an_error(hub, status):
    hub.statuses = [status] * 9
    if status is None:
        stop(hub)
    with pytest.raises(farm.UsageError, match="name its commit or set HF_HUB_OFFLINE=1"):
        content(URI)


def test_a_commit_needs_no_hub(hub):
    stop(hub)
    assert content(f"hf://owner/repo@{FIRST}/model.onnx") == FIRST


def test_offline_the_branch_is_where_it_was_last_seen(hub, monkeypatch):
    assert content(URI) == SECOND
    stop(hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert content(URI) == SECOND


def test_a_hub_that_fails_between_two_requests_gives_no_older_commit(hub):
    hub.statuses = [200, 503]
    assert content(URI) == SECOND


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [
        (403, "GatedRepo", "gated; accept its terms.*HF_TOKEN"),
        (404, "RepoNotFound", "no such repository, or it is private or gated; check its name"),
        (404, "RevisionNotFound", 'no revision "v2"'),
        (404, "EntryNotFound", "has no config.json; name an .onnx file"),
    ],
)
def test_a_checkpoint_that_cannot_be_had_gets_advice(hub, status, code, advice):
    hub.statuses, hub.error_code = [status], code
    with pytest.raises(farm.UsageError, match=advice):
        Source.find("hf://owner/repo@v2")


def test_only_a_named_commit_or_offline_mode_trusts_a_partial_download(hub, monkeypatch):
    with pytest.raises(farm.UsageError, match="does not list its files"):
        Source.find("hf://owner/repo")
    assert Source.find(f"hf://owner/repo@{SECOND}").files == ("config.json",)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Source.find("hf://owner/repo/").lasting_name == f"hf://owner/repo@{SECOND}"
