"""`report.html`: the report's JSON beside the scripts that draw it. All the drawing is the browser's work."""

import base64
import hashlib
from pathlib import Path

_FOUNDATIONS = ("formats", "elements", "report", "panel")
_PARTS = (
    "checks",
    "tasks",
    "timeline",
    "graph",
    "clusters",
    "shards",
    "fallbacks",
    "latency",
    "mixes",
    "jobs",
)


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
    return Path(__file__).with_name(name).read_bytes()
