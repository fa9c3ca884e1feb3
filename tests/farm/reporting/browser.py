"""Opens pages in headless Chromium, uses them as a reader would, and says what is on them."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", *(["--no-sandbox"] if os.geteuid() == 0 else [])),
)


def visit(pages, folder):
    """For each page, what reader.js saw. Each lies in a frame of one host page, whose script can reach into it."""
    frames = "".join(
        f'<iframe name="{name}" width="1280" srcdoc="{html.escape(page.decode())}"></iframe>'
        for name, page in pages.items()
    )
    script = Path(__file__).with_name("reader.js").read_text()
    host = folder / "host.html"
    host.write_text(f'<meta charset="utf-8"><body>{frames}<script>{script}</script>', encoding="utf-8")
    own = (f"--user-data-dir={folder / 'profile'}", "--enable-logging=stderr", "--dump-dom", host.as_uri())
    ran = subprocess.run([CHROMIUM, *_FLAGS, *own], capture_output=True, text=True, timeout=300, check=True)
    complaints = [line for line in re.findall(".*CONSOLE.*", ran.stderr) if "source: chrome://" not in line]
    assert not complaints, complaints
    return json.loads(html.unescape(re.search("<output>(.*)</output>", ran.stdout, re.DOTALL)[1]))
