"""Builds a small batch, and takes the picture of its report that the README shows. Run it on an idle machine.

python -m benchmarks.report_picture [docs/reference/report.png]
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

from benchmarks.chromium import chromium
from benchmarks.decoder import write_decoder
from benchmarks.workbench import FARM

_MANIFEST = """
defaults:
  dims: {batch_size: 1, sequence_length: 128}
jobs:
  - name: minilm
    model: &minilm hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    dims: {sequence_length: [32, 128]}
    expect: {max_latency_ratio: 1.5}
  - name: decoder-30
    model: decoder-30.onnx
  - name: minilm-opt-out
    model: *minilm
    options: {opt_out: [Softmax]}
"""
_WIDTH, _MARGIN = 1240, 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, nargs="?", default=Path("docs/reference/report.png"))
    picture = parser.parse_args().picture
    with tempfile.TemporaryDirectory(prefix="farm-picture-") as scratch:
        folder = Path(scratch)
        write_decoder(folder / "decoder-30.onnx", 30)
        (folder / "jobs.yaml").write_text(_MANIFEST)
        subprocess.run(
            [FARM, "build", "jobs.yaml", "--cache", "cache", "-o", "build"], cwd=folder, check=True
        )
        take_picture(folder / "build" / "report.html", picture)
    print(f"picture: {picture}")


def take_picture(report: Path, picture: Path) -> None:
    """Of the page from its top to the end of the latency table."""
    with chromium() as browser:
        page = browser.new_page(viewport={"width": _WIDTH, "height": 800}, color_scheme="light", offline=True)
        page.goto(report.as_uri())
        bottom = page.locator("#latency").evaluate("section => section.getBoundingClientRect().bottom")
        page.screenshot(
            path=picture, full_page=True, clip={"x": 0, "y": 0, "width": _WIDTH, "height": bottom + _MARGIN}
        )


if __name__ == "__main__":
    main()
