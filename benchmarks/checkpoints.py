"""From a name on the Hub to a bundle, with an empty cache, and then the same for fine-tunes. Needs the `export` extra.

python -m benchmarks.checkpoints [REPOSITORY ...]
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import torch
import transformers

from benchmarks.measure import Samples, seconds_of
from benchmarks.workbench import FARM
from farm.reporting.report import Report

CLASSES = {
    "cross-encoder/ms-marco-MiniLM-L6-v2": "AutoModelForSequenceClassification",
    "sentence-transformers/all-mpnet-base-v2": "AutoModel",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "AutoModelForSequenceClassification",
    "google/vit-base-patch16-224": "AutoModelForImageClassification",
    "facebook/wav2vec2-base-960h": "AutoModelForCTC",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
}
_FINE_TUNES = 3


def _row(repository: str, scratch: Path) -> str:
    def build(source: object) -> tuple[float, Report]:
        os.sync()
        seconds = seconds_of([FARM, "build", source, "--cache", scratch / "cache", "-o", scratch / "out"])
        return seconds, Report.model_validate_json((scratch / "out/report.json").read_bytes())

    model = getattr(transformers, CLASSES[repository]).from_pretrained(repository).requires_grad_(False)
    first, report = build(f"hf://{repository}")
    export, times = report.jobs[0].export, []
    assert export is not None
    for number in range(_FINE_TUNES):
        folder = scratch / f"tuned{number}"
        huggingface_hub.snapshot_download(repository, allow_patterns=["*.json", "*.txt"], local_dir=folder)
        for weight in model.parameters():
            weight *= 1 + 0.02 * torch.randn_like(weight)
        model.save_pretrained(folder)
        times.append(build(folder)[0])
        shutil.rmtree(folder)
    name = repository.rpartition("/")[2]
    return f"| {name} | {first:.0f} s | {export.relative_error:.0e} | {Samples(tuple(times)).shown()} |"


def main() -> None:
    print("| Checkpoint | From its name | Error against PyTorch | A fine-tune |\n|---|--:|--:|--:|")
    for repository in sys.argv[1:] or CLASSES:
        with tempfile.TemporaryDirectory(prefix="farm-bench-") as scratch:
            print(_row(repository, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
