"""Runs the examples of README.md and docs/, and checks what those pages name.

A page's `python` and `sh` blocks run in order in one folder, which holds `model.onnx` (tests/harness/layers.py),
`in.npz`, `jobs/` and `build/model`, built at batch=1. `$HEAD` is the address of a Ray. A `yaml` block must be
a manifest, and with `save=NAME` it is written to that folder. A block marked `no-run` is only parsed.
One marked `from=PATH` quotes that file, with `...` for what it leaves out.
"""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import textwrap
import tomllib
from dataclasses import dataclass
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest
import yaml

import farm
import farm.dispatch.dispatcher
from farm.manifest import manifest_schema, read_jobs
from farm.manifest.options import Options
from tests.farm.cli.surface import commands
from tests.harness.building import FARM
from tests.harness.layers import layered_model, sample_input

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
ARCHITECTURE = ROOT / "docs/internals/architecture.md"
FENCE = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
COMMENT = re.compile(r"(?<!\S)#.*")
REACHES_OUT = re.compile(
    r"://|import ray|(?:^|[;&|] *)(?:pip|make|git|ray|ssh|sudo|docker|apt)\b", re.MULTILINE
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@dataclass(frozen=True)
class Block:
    language: str
    marks: list[str]
    code: str


def in_folder(name):
    return [page for page in PAGES if page.parent.name == name]


def blocks(page):
    for _, info, code in FENCE.findall(page.read_text()):
        language, *marks = info.split() or [""]
        yield Block(language, marks, textwrap.dedent(code))


def prose(page):
    return FENCE.sub("", page.read_text())


@pytest.fixture(scope="module")
def template(tmp_path_factory, ray_address):
    folder = tmp_path_factory.mktemp("docs")
    onnx.save(layered_model(), folder / "model.onnx")
    np.savez(folder / "in.npz", x=sample_input())
    shutil.copytree(ROOT / "jobs", folder / "jobs")
    places = {"output": folder / "build", "cache": folder / ".cache", "address": ray_address}
    assert farm.build(folder / "model.onnx", dims={"batch": 1}, **places).ok
    return folder


@pytest.fixture
def scratch(template, tmp_path, monkeypatch, ray_address):
    """A reader's folder. Builds that name no Ray join the tests' one, which spares starting theirs."""
    folder = shutil.copytree(template, tmp_path / "work")
    wrapper = tmp_path / "farm"
    wrapper.write_text(
        f'#!/bin/sh\nif [ "$1" = build ]; then shift; set -- build --address {ray_address} "$@"; fi\n'
        f'exec {shlex.quote(FARM)} "$@"\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setattr(farm.dispatch.dispatcher, "address_of_own_ray", lambda: ray_address)
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path), str(Path(FARM).parent), os.environ["PATH"]]))
    monkeypatch.setenv("HEAD", ray_address)
    monkeypatch.setenv("FARM_CACHE", str(folder / ".cache"))
    monkeypatch.chdir(folder)
    return folder


@each_page
def test_examples(page, scratch):
    names = {"__name__": "example"}
    for block in blocks(page):
        runs = "no-run" not in block.marks
        assert block.language not in ("bash", "shell", "console", "py", "yml"), "use sh, python or yaml"
        if runs and block.language in ("python", "sh"):
            assert not REACHES_OUT.search(COMMENT.sub("", block.code)), (
                f"mark this block no-run:\n{block.code}"
            )
        if block.language == "python":
            code = compile(block.code, f"an example of {page.name}", "exec")
            if runs:
                exec(code, names)
        elif block.language == "sh":
            shell = ["bash", "-e", "-o", "pipefail", "-c" if runs else "-nc", block.code]
            ran = subprocess.run(shell, capture_output=True, text=True, timeout=600)
            assert ran.returncode == 0, f"{block.code}\n{ran.stdout}\n{ran.stderr}"
        elif block.language == "yaml":
            yaml.safe_load(block.code)
            if runs:
                check_manifest(block.code, scratch.with_name("manifests"))
        for mark in block.marks:
            if mark.startswith("save="):
                (scratch / mark.removeprefix("save=")).write_text(block.code)


def check_manifest(text, folder):
    folder.mkdir(exist_ok=True)
    for name in re.findall(r"(?<![/\w.:~-])\w[\w/.-]*\.(?:onnx|npz)", text):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    (folder / "farm.yaml").write_text(text)
    assert read_jobs(str(folder / "farm.yaml")).jobs
    jsonschema.validate(yaml.safe_load(text), manifest_schema())


@pytest.mark.parametrize("page", in_folder("guide"), ids=lambda page: page.stem)
def test_a_guide_starts_with_a_command_that_is_run(page):
    assert re.match(r"# .+\n\n```sh\nfarm ", page.read_text())


def test_users_need_none_of_the_source_s_own_words():
    words = re.compile(r"\b(?:ladder|rung|reliance|piece)s?\b", re.IGNORECASE)
    pages = [PAGES[0], *in_folder("guide"), *in_folder("reference")]
    assert [(page.name, word) for page in pages for word in words.findall(page.read_text())] == []


def test_quoted_source_is_current():
    quotes = [
        (line.strip(), mark.removeprefix("from="))
        for page in PAGES
        for block in blocks(page)
        for mark in block.marks
        if mark.startswith("from=")
        for line in block.code.splitlines()
        if line.strip(" .,")
    ]
    assert quotes
    assert [(line, path) for line, path in quotes if line not in (ROOT / path).read_text()] == []


@each_page
def test_links_lead_somewhere(page):
    assert [
        (target, anchor)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ] == []


def test_every_page_is_listed():
    listed = {target for page in (PAGES[0], ARCHITECTURE) for target, _ in links(page)}
    assert set(PAGES[1:]) - listed == set()


def test_the_pages_that_the_source_names_exist():
    folders = ["benchmarks", "examples", "farm", "jobs", "passes", "runtime", "tests", "workers"]
    files = [ROOT / "Makefile", ROOT / "cluster.yaml"]
    files += [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    named = {name for file in files for name in re.findall(r"docs/[\w/-]+\.\w+", file.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def links(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub("`[^`]*`", "", prose(page))):
        name, _, anchor = link.partition("#")
        yield Path(os.path.normpath(page.parent / name)) if name else page, anchor


def anchors(page):
    headings = re.findall("^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_what_is_named_exists(page):
    scripts = [block.code.replace("\\\n", " ") for block in blocks(page) if block.language == "sh"]
    spans = [" ".join(span.split()) for span in re.findall("`([^`]+)`", prose(page))]
    assert [name for text in (*scripts, *spans) for name in unknown_names(text)] == []


def unknown_names(script):
    """The commands and flags of `farm`, options, make targets, paths and modules that a script names in vain."""
    script = COMMENT.sub("", script)
    flags = {name: {"-h", "--help"}.union(*(p.opts for p in each.params)) for name, each in commands()}
    for line in re.findall(r"(?:^|[;&|(] *|/bin/)(farm [^\n;&|]*)", script, re.MULTILINE):
        name = max((name for name in flags if f"{line} ".startswith(f"{name} ")), key=len)
        if name in ("farm", "farm cache") and re.match(" [a-z]", line.removeprefix(name)):
            yield line
        yield from (f"{name} {f}" for f in re.findall(r"[ \[](--?[a-z][\w-]*)", line) if f not in flags[name])
    for option in re.findall(r"--set[ =]['\"]?([a-z][\w-]*)[.=]", script):
        if option.replace("-", "_") not in Options.model_fields:
            yield f"--set {option}"
    for target in re.findall(r"(?:^|[;&|] *)make ([a-z][\w-]*)", script, re.MULTILINE):
        makefile = ROOT / "Makefile"
        if not (
            makefile.exists() and re.search(rf"^([\w-]+ )*{target}( [\w-]+)*:", makefile.read_text(), re.M)
        ):
            yield f"make {target}"
    for path in re.findall(r"^(?:benchmarks|farm|passes|runtime|tests|workers)/[\w/.]*$", script):
        if not (ROOT / path).exists():
            yield path
    for module in re.findall(r"python3? -m (\w[\w.]*\w)", script):
        if not can_be_run(module):
            yield f"python -m {module}"


def can_be_run(module):
    """A package of the extra `export` lives in another environment, so its name is all that can be checked."""
    package = module.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        return package.replace("_", "-") in extras["export"]
    return importlib.util.find_spec(module) is not None


def test_names_that_do_not_exist_are_noticed():
    script = (
        "farm bild x\nfarm cache stats --jsn | farm plan m --set fule=1\nmake nothing; python -m farm.none"
    )
    expected = ["farm bild x", "farm cache stats --jsn", "--set fule", "make nothing", "python -m farm.none"]
    assert list(unknown_names(script)) == expected
    assert list(unknown_names("farm/none.py")) == ["farm/none.py"]
