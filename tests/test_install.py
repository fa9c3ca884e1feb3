"""Installs the project and its runtime as a user would, outside the checkout, and runs MiniLM with them."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import farm
from benchmarks.serving import sentence
from farm.model.source import Source
from farm_runtime.engines.reference import Reference
from tests.harness.building import MINILM
from tests.runtime.test_alone import RELEASED_BUNDLES

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def run(*command, folder):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    ran = subprocess.run(
        list(map(str, command)), cwd=folder, env=variables, capture_output=True, text=True, timeout=1800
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


def environment(folder, *requirements):
    run(sys.executable, "-m", "venv", folder / "venv", folder=folder)
    run(folder / "venv/bin/pip", "install", *requirements, folder=folder)
    return folder / "venv/bin"


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    """A bundle for any batch and length."""
    folder = tmp_path_factory.mktemp("minilm")
    assert farm.build(MINILM, output=folder).ok
    return folder / "model"


def test_the_runtime_alone_is_small_and_runs_new_and_old_bundles(minilm, tmp_path):
    source = f"{repository(tmp_path)}#subdirectory=runtime"
    scripts = environment(tmp_path, source)
    (packages,) = scripts.parent.glob("lib/*/site-packages")
    # The others came with the environment.
    installed = [
        p for p in packages.iterdir() if not re.match(r"pip\b|setuptools|pkg_resources|_distutils", p.name)
    ]
    size = sum(file.stat().st_blocks * 512 for top in installed for file in (top, *top.rglob("*")))
    print(f"the runtime takes {size / 1e6:.1f} MB on disk")
    assert size <= 150e6

    np.savez(tmp_path / "in.npz", **sentence(32))
    program = f"np.save('out', farm_runtime.load({str(minilm)!r}).run(None, dict(np.load('in.npz')))[0])"
    said = run(scripts / "python", "-c", RELEASED_BUNDLES + program, folder=tmp_path).stdout
    assert "[fallback]" in said
    (expected,) = Reference(str(Source.find(MINILM).path)).run(sentence(32))
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-3)

    run(
        scripts / "pip",
        "install",
        "--no-compile",
        "compile-farm-runtime[fallback]",
        folder=tmp_path,
    )
    assert run(scripts / "python", "-c", RELEASED_BUNDLES, folder=tmp_path).stdout == "None\n"


def test_the_oldest_libraries_that_are_declared_work(tmp_path):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    floors = ["==".join(found.groups()) for each in declared if (found := re.match(r"(.*)>=([\d.]+)", each))]
    scripts = environment(tmp_path, "--no-compile", ROOT, *floors, "transformers==4.57.*")
    assert "--dim" in run(scripts / "farm", "build", "-h", folder=tmp_path).stdout
    flags = ("--dim", "batch_size=1", "--dim", "sequence_length=8", "--cache", "cache", "--verify")
    run(scripts / "farm", "build", MINILM, *flags, folder=tmp_path)


def test_the_recipes_for_fastembed_and_optimum_give_onnxruntime_s_embeddings(minilm, tmp_path):
    """Set FARM_TEST_EMBEDDERS to the `bin` folder of an environment that already has the two libraries."""
    from tests.test_docs import blocks

    if given := os.environ.get("FARM_TEST_EMBEDDERS"):
        scripts = Path(given)
    else:
        scripts = environment(tmp_path, "--no-compile", "torch==2.13.0", "fastembed", "optimum-onnx")
    run(scripts / "pip", "install", "--no-compile", ROOT / "runtime", folder=tmp_path)
    (tmp_path / "build").mkdir()
    (tmp_path / "build/model").symlink_to(minilm)
    recipes = [
        block.code for block in blocks(ROOT / "docs/reference/sessions.md") if "embeddings =" in block.code
    ]
    assert len(recipes) == 2
    on_onnxruntime = (
        "import farm_runtime, onnxruntime\nreal = onnxruntime.InferenceSession\n"
        f"farm_runtime.InferenceSession = lambda _, *a, **k: real({str(Source.find(MINILM).path)!r}, *a, **k)\n"
    )
    never_onnxruntime = "import onnxruntime\ndel onnxruntime.InferenceSession.__base__.run\n"
    for recipe in recipes:
        for name, start in (("theirs", on_onnxruntime), ("ours", never_onnxruntime)):
            program = f"{start}{recipe}\nimport numpy\nnumpy.save('{name}', numpy.asarray(embeddings))"
            run(scripts / "python", "-c", program, folder=tmp_path)
        ours, theirs = (np.load(tmp_path / f"{name}.npy") for name in ("ours", "theirs"))
        assert (len(ours), ours.shape[-1]) == (2, 384)
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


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
