"""`report.html`: the report's JSON beside the scripts that draw it. All the drawing is the browser's work."""

import base64
import hashlib
import io
from pathlib import Path

_FOLDER = str(Path(__file__).parent)
_FOUNDATIONS = ("formats", "elements", "report", "panel")
_PARTS = ("checks", "tasks", "timeline", "graph", "clusters", "shards", "fallbacks", "latency", "jobs")


def report_page(report_json: bytes) -> bytes:
    script = b"".join(_read(f"{name}.js") for name in (*_FOUNDATIONS, *_PARTS, "overview"))
    return _read("page.html") % {
        b"style": _read("page.css"),
        b"script": script,
        b"script_hash": base64.b64encode(hashlib.sha256(script).digest()),
        # With no "<" in it, no name can end the element that holds it.
        b"report": report_json.replace(b"<", b"\\u003c"),
    }


def _read(name: str) -> bytes:
    with io.FileIO(
        f"{_FOLDER}/{name}"
    ) as file:  # Half the time of `Path.read_bytes`, and every build pays it.
        return file.readall()
