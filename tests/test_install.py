"""Installs the project as a user would, outside the checkout, and builds and runs MiniLM with it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from farm.model.source import Source
from farm_runtime.engines.reference import Reference
from tests.building import MINILM

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    ran = subprocess.run(
        list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True, timeout=1800
    )
    assert ran.returncode == 0, f"{command}\n{ran.stdout}\n{ran.stderr}"
    return ran


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT, folder=folder)
    (built,) = folder.glob("*.whl")
    return built


def repository(_folder):
    """Its last commit, not the working tree."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, repository])
def test_a_new_environment_builds_and_runs_minilm(source, tmp_path):
    scripts, plain, crowded = tmp_path / "venv" / "bin", tmp_path / "plain", tmp_path / "my project"
    run(sys.executable, "-m", "venv", scripts.parent, folder=tmp_path)
    run(scripts / "pip", "install", "--no-compile", source(tmp_path), folder=tmp_path)
    plain.mkdir()
    for package in ("workers", "passes"):
        (crowded / package).mkdir(parents=True)
        (crowded / package / "__init__.py").write_text("raise ImportError('the user has one of this name')")
    ids = np.random.default_rng(0).integers(1000, 2000, (1, 16))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    (expected,) = Reference(str(Source.find(MINILM).path)).run(feeds)

    for folder in (plain, crowded):
        flags = (
            "--dim",
            "batch_size=1",
            "--dim",
            "sequence_length=16",
            "--cache",
            "cache",
            "--json",
            "--quiet",
        )
        built = run(scripts / "farm", "build", MINILM, *flags, folder=folder)
        report = json.loads(built.stdout)
        assert built.stderr == ""
        assert report["compiles"] > 0
        assert report["jobs"][0]["variants"][0]["fallback_nodes"] == 0
        assert (folder / "build" / "report.html").exists()
        np.savez(folder / "in.npz", **feeds)
        run(scripts / "farm", "run", "build/model", "--input", "in.npz", "--output", "out.npz", folder=folder)
        np.testing.assert_allclose(np.load(folder / "out.npz")["last_hidden_state"], expected, atol=1e-3)
