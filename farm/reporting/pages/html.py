"""`report.html`: the report's JSON beside the scripts that draw it. All the drawing is the browser's work."""

import base64
import hashlib
from pathlib import Path

_SCRIPTS = (
    *("formats.js", "elements.js", "report.js", "panel.js"),
    *(
        "tasks.js",
        "timeline.js",
        "graph.js",
        "clusters.js",
        "shards.js",
        "fallbacks.js",
        "latency.js",
        "jobs.js",
    ),
    "overview.js",
)


def report_page(report_json: bytes) -> bytes:
    folder = Path(__file__).parent
    script = b"".join((folder / name).read_bytes() for name in _SCRIPTS)
    return (folder / "page.html").read_bytes() % {
        b"style": (folder / "page.css").read_bytes(),
        b"script": script,
        b"script_hash": base64.b64encode(hashlib.sha256(script).digest()),
        # With no "<" in it, no name can end the element that holds it.
        b"report": report_json.replace(b"<", b"\\u003c"),
    }
