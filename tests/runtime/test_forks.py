"""Forks and interrupts at awkward moments."""

import subprocess
import sys
from pathlib import Path

import pytest

import farm_runtime
from tests.end_to_end.graphs.test_decoders import decoder_model
from tests.harness.building import Lab


def program(*arguments):
    command = [sys.executable, "-m", "tests.runtime.forking", *map(str, arguments)]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert (ran.returncode, ran.stderr) == (0, "")
    return ran.stdout


@pytest.fixture(scope="module")
def mixed(shop, embedder):
    """Its matrix product is a fallback step with a pool of threads."""
    return shop.build(embedder.model, options={"opt_out": ["MatMul"]})


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("decoder")).build(decoder_model())


@pytest.mark.parametrize("which", ["embedder", "mixed"])
def test_a_child_that_was_forked_from_c_runs_and_ends(request, which):
    program("fork_from_c", request.getfixturevalue(which).bundle)


def test_a_fork_during_another_thread_s_first_fallback_step(mixed):
    program("fork_during_an_import", mixed.bundle)


def test_a_fork_during_another_thread_s_first_bound_call(embedder):
    program("fork_during_a_bound_call", embedder.bundle)


def test_a_fork_waits_for_all_that_a_session_imports(mixed):
    assert program("imports_that_a_fork_could_split", mixed.bundle) == ""


def test_no_property_of_the_runtime_holds_a_lock_that_a_child_could_inherit():
    files = Path(farm_runtime.__file__).parent.rglob("*.py")
    lines = [(file.name, line) for file in files for line in file.read_text().splitlines()]
    assert [name for name, line in lines if "functools" in line and "cached_property" in line] == ["forks.py"]


@pytest.mark.parametrize("fork", ["python", "c"])
def test_a_child_goes_on_growing_its_parent_s_cache_in_place(decoder, fork):
    program("cache_grown_by_a_child", decoder.bundle, fork)


def test_ctrl_c_in_the_first_call_leaves_no_thread_and_a_session_that_works(embedder):
    program("interrupted_first_call", embedder.bundle)
