"""A worker gets a model from the Hub by itself, here from a server on loopback."""

import http.server
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants

import farm
from tests.farm.building.test_jobs_on_workers import Batch, cache  # noqa: F401
from tests.harness.faults import wait_until
from tests.harness.local_workers import local_workers

pytestmark = pytest.mark.slow


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the files of `server.folder`. At each download it notes the copies in `server.temporary`."""

    def do_HEAD(self):
        self.file = self.server.folder / Path(self.path).name
        self.send_response(200)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", self.file.name.encode().hex())
        self.send_header("Content-Length", str(self.file.stat().st_size))
        self.end_headers()

    def do_GET(self):
        self.server.seen |= {each.name for each in self.server.temporary.rglob("*.onnx")}
        self.do_HEAD()
        self.wfile.write(self.file.read_bytes())

    def log_message(self, *_):
        pass


def test_it_leaves_nothing_of_it_behind(cache, tmp_path, monkeypatch):  # noqa: F811
    batch, home, temporary = Batch(tmp_path, cache), tmp_path / "home", tmp_path / "temporary"
    temporary.mkdir()
    heard = []
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.folder, server.temporary, server.seen = tmp_path, temporary, set()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        variables = {"HF_ENDPOINT": endpoint, "HF_HOME": str(home), "HF_HUB_OFFLINE": "0"}
        variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TMPDIR": str(temporary)}
        with local_workers(1, job_prelude=f"import os; os.environ.update({variables})", hosts=["elsewhere"]):
            options = {"min_cluster_size": 1, "share_weights": True}
            places = {"output": batch.out, "cache": cache, "address": "head:1"}
            report = farm.build(
                "hf://owner/repo/a.onnx", options=options, verify=True, listener=heard.append, **places
            )
        server.shutdown()
    assert not [each.message for each in heard if getattr(each, "is_warning", False)]
    assert report.ok and not report.jobs[0].driver_tasks and report.driver.relayed_bytes == 0
    assert server.seen == {"a.onnx"}
    wait_until(lambda: not list(temporary.glob("farm-*")))
    assert not [each for folder in (home, temporary) for each in folder.rglob("a.*")]
    del batch.weights["b"]
    batch.assert_right()
