"""A back end that lies, crashes, hangs or refuses costs one node, and the report says so."""

import os
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

import farm
from tests.harness.building import FARM, OTHER_CPU, Built, parse
from tests.harness.fake_worker import FakeWorker, fails
from workers.iree_backend.mlir.tools import stock_compiler

AROUND_ATAN = "g (float[4] x) => (float[4] y) { a = Tanh(x)  b = Atan(a)  y = Add(b, x) }"
X = {"x": np.array([-1, 0, 0.5, 2], np.float32)}
LIE = "sed -i s/onnx.Atan/onnx.Erf/ shard.mlir"
CRASH = "kill -SEGV $$"


def faulty_compiler(folder, fault):
    """The real compiler, but for shards with an Atan, of which it keeps count in `faults`."""
    script = folder / "iree-compile"
    script.write_text(f"""#!/bin/sh
        if grep -qs onnx.Atan shard.mlir; then
            echo "$(grep -c -e torch.operator -e linalg.generic shard.mlir)" >> {shlex.quote(str(folder / "faults"))}
            {fault}
        fi
        exec {shlex.quote(stock_compiler())} "$@"
    """)
    script.chmod(0o755)
    return str(script)


def faults(lab):
    """How many nodes each faulty compile was given."""
    return [int(line) for line in (lab.folder / "faults").read_text().split()]


def reproduce(lab, fallback, *first_on_path):
    path = os.pathsep.join([*map(str, first_on_path), str(Path(FARM).parent), os.environ["PATH"]])
    script = lab.output / "reproducers" / "model" / fallback.reproducer / "reproduce.sh"
    return subprocess.run(["sh", script], capture_output=True, text=True, env={**os.environ, "PATH": path})


def test_a_lie_is_caught_isolated_remembered_and_reproduced(lab):
    options = {"compiler": faulty_compiler(lab.folder, LIE), "max_retries": 0}
    built = lab.build(AROUND_ATAN, **options)
    built.assert_agrees(X)
    (fallback,) = built.variant.fallbacks
    assert (fallback.op, built.variant.clusters) == ("Atan", 2)
    assert "mismatch" in fallback.reason

    before = faults(lab)
    # Another option makes another plan, which must come from the cached verdicts.
    again = lab.build(AROUND_ATAN, **options, max_cluster_size=99)
    assert (again.report.compiles, again.fallback_ops, faults(lab)) == (0, ["Atan"], before)

    honest = reproduce(lab, fallback)
    assert honest.returncode == 0, honest.stdout + honest.stderr
    assert "[FAILED]" in reproduce(lab, fallback, lab.folder).stdout


def test_with_the_check_off_a_lie_goes_through_and_is_reported_as_unchecked(lab):
    built = lab.build(AROUND_ATAN, compiler=faulty_compiler(lab.folder, LIE), check=False)
    assert [(shard.check, shard.unchecked_reason) for shard in built.variant.shards] == [
        ("unchecked", "the check is off")
    ]
    with pytest.raises(AssertionError, match="Mismatched"):
        built.assert_agrees(X)


def test_a_crash_in_a_repeated_block_is_found_once(lab):
    blocks = " ".join(
        f"a{n} = Mul(t{n}, w{n})  b{n} = Atan(a{n})  t{n + 1} = Add(b{n}, t{n})" for n in range(4)
    )
    weights = ", ".join(f"float[4] w{n} = {{1, 2, 3, {n}}}" for n in range(4))
    text = f"g (float[4] t0) => (float[4] t4) <{weights}> {{ {blocks} }}"
    built = lab.build(text, compiler=faulty_compiler(lab.folder, CRASH), max_retries=0, max_cluster_size=3)
    built.assert_agrees({"t0": X["x"]})
    assert built.fallback_ops == ["Atan"] * 4
    assert all("crashed" in fallback.reason for fallback in built.variant.fallbacks)
    assert faults(lab).count(1) == 1


def test_gentler_flags_are_tried_before_a_shard_is_split(lab):
    fault = f'case "$*" in *data-tiling*) {CRASH};; esac'
    built = lab.build(AROUND_ATAN, compiler=faulty_compiler(lab.folder, fault))
    (shard,) = built.variant.shards
    assert (shard.nodes, shard.recipe, [each.kind for each in shard.attempts]) == (3, "default", ["crashed"])


def test_another_cpu_is_built_as_the_stand_in_that_passed(lab):
    compiler = faulty_compiler(lab.folder, f'case "$*" in *data-tiling*) {LIE};; esac')
    (job,) = lab.build(AROUND_ATAN, targets=["host", OTHER_CPU], compiler=compiler).report.jobs
    shards = [shard for variant in job.variants for shard in variant.shards]
    assert [(shard.recipe, shard.attempts[-1].kind) for shard in shards] == [("default", "mismatch")] * 2
    assert [shard.check for shard in shards] == ["passed", "passed_on_host"]


@pytest.mark.parametrize("kind", ["timed_out", "out_of_memory", "internal"])
def test_what_is_no_verdict_falls_back_with_a_warning_unless_fallback_is_off(lab, kind):
    model, events = lab.save(AROUND_ATAN), []
    places = {"output": lab.output, "cache": lab.cache, "listener": events.append}
    with FakeWorker(lambda _: fails(kind)).in_place():
        built = Built(
            model, lab.output / "model", farm.build(model, options={"min_cluster_size": 1}, **places), events
        )
        (refused,) = farm.build(model, options={"min_cluster_size": 1, "fallback": False}, **places).jobs
    built.assert_agrees(X)
    assert any(f"scripted {kind}" in warning for warning in built.warnings)
    assert "fallback is off" in refused.error


def test_a_hang_is_isolated_and_never_remembered(lab):
    mended = lab.folder / "mended"
    compiler = faulty_compiler(lab.folder, f"test -e {shlex.quote(str(mended))} || exec sleep 600")
    text = "g (float[4] x) => (float[4] y) { a = Atan(x)  y = Exp(a) }"
    options = {"compiler": compiler, "max_retries": 0, "shard_time_limit": 6}
    built = lab.build(text, **options)
    built.assert_agrees(X)
    (fallback,) = built.variant.fallbacks
    assert fallback.op == "Atan" and "shard_time_limit" in fallback.reason

    mended.touch()
    again = lab.build(text, **options | {"shard_time_limit": 600})  # The limit is in no key.
    assert (again.fallback_ops, again.variant.clusters) == ([], 1)


REFUSED = """
    g (float[1,2,4,4] x, float[2,1,3,1] at) => (float[1,1,4,7] y) {
        t = Tanh(at)
        s = ConvTranspose<auto_pad = "SAME_UPPER", strides = [1, 2]>(x, t)
        y = Neg(s)
    }"""


def test_a_refusal_is_blamed_on_its_node_and_fails_with_the_stock_tools(lab):
    built = lab.build(REFUSED)
    (fallback,) = built.variant.fallbacks
    assert fallback.op == "ConvTranspose" and "refused" in fallback.reason
    ended = reproduce(lab, fallback)
    assert ended.returncode != 0 and "onnx.ConvTranspose" in ended.stderr

    (job,) = lab.build(REFUSED, fallback=False).report.jobs
    assert job.status == "failed"
    assert "fallback is off" in job.error and "ConvTranspose" in job.error


def test_a_shard_that_no_generated_input_fits_is_split_until_each_part_is_checked(lab):
    text = """
        g (float[4] x, int64[2] id) => (float[2] y) <int64 first = {1000}> {
            shifted = Sub(id, first)
            at = Abs(shifted)
            y = Gather(x, at)
        }"""
    for _ in range(2):  # That no input fits is not remembered.
        built = lab.build(text)
        assert ([shard.check for shard in built.variant.shards], built.fallback_ops) == (["passed"] * 2, [])
        assert built.report.core_usage.records and not built.warnings
    built.assert_agrees({**X, "id": np.array([1003, 999])})


@pytest.mark.parametrize("width", [300, pytest.param(17_000, marks=pytest.mark.slow)])
def test_a_fallback_step_may_hold_more_weights_than_a_protobuf_message(lab, width):
    model = parse(f"g (float[1,{width}] x) => (float[1,{width}] y) {{ h = MatMul(x, a)  y = MatMul(h, b) }}")
    for name, scale in (("a", 2), ("b", 3)):
        tensor = model.graph.initializer.add(
            name=name, data_type=1, dims=[width] * 2, data_location="EXTERNAL"
        )
        tensor.external_data.add(key="location", value=name)
        np.fill_diagonal(np.memmap(lab.folder / name, np.float32, "w+", shape=(width, width)), scale)
    x = np.arange(width, dtype=np.float32)[None]
    session = farm.load(lab.build(model, opt_out="*").bundle)
    for _ in range(2):
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], 6 * x)
