"""What a build tells of itself: pass times, core records, memory, analyses, dumps and tuning."""

import json
from collections import Counter

import numpy as np
import pytest

from farm_runtime.errors import FarmError
from passes.shapes import Facts
from passes.shards import Shard
from tests.harness.building import Lab
from workers.messages.results import Inferred
from workers.planning.merging.merge import require_agreement

KIB = 1024
TWO_SHARDS = """
    g (float[256,256] x) => (float[1,1] y) {
        [wide] a = Concat<axis = 0>(x, x, x, x)
        [square] b = MatMul(a, x)
        [last] y = ReduceMax(b)
    }"""
APART = {"scopes": {"first": ["wide"], "second": ["square", "last"]}}


@pytest.fixture(scope="module")
def shared(tmp_path_factory, ray_address):
    return Lab(tmp_path_factory.mktemp("records"), ray_address)


@pytest.fixture(scope="module")
def built(shared):
    records = shared.folder / "cores.jsonl"
    return shared.build(TWO_SHARDS, **APART, record_core=str(records), dump_pass_ir=True)


def test_pass_times_are_the_sum_of_the_workers_own(built):
    records = built.report.core_usage.records
    assert len({record.slot for record in records}) == 2
    summed = Counter()
    for record in records:
        summed.update(record.pass_times)
    assert {"infer_shard_shapes", "memory_scheduling", "iree_compile", "check"} <= set(summed)
    assert {name: built.report.pass_times[name] for name in summed} == pytest.approx(summed, rel=1e-12)
    assert {"fold_shapes", "mark_for_compilation", "link"} <= set(built.report.pass_times)
    assert built.report.compiler_times


def test_core_records_add_up_and_are_appended_to_a_file(shared, built):
    usage = built.report.core_usage
    assert usage.cpu_seconds == pytest.approx(sum(record.cpu_seconds for record in usage.records))
    # No kernel fits a product without weights, so the second shard takes two rungs.
    assert [(host.slots, host.tasks) for host in usage.hosts] == [(2, 3)]
    assert max(record.most_workgroups or 0 for record in usage.records) > 1
    lines = (shared.folder / "cores.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in lines] == [record.model_dump() for record in usage.records]


def test_core_records_include_the_compiler_s_cpu_time(lab):
    from workers.iree_backend.mlir.tools import stock_compiler

    compiler = lab.folder / "busy-compiler"
    spin = "python3 -c 'import time\nwhile time.process_time() < 3: pass'"
    compiler.write_text(f'#!/bin/sh\n{spin}\nexec "{stock_compiler()}" "$@"\n')
    compiler.chmod(0o755)
    built = lab.build("g (float[2] x) => (float[2] y) { y = Neg(x) }", compiler=str(compiler))
    (record,) = built.report.core_usage.records
    assert record.cpu_seconds > 3


def test_the_ir_after_each_pass_is_collected_from_the_workers_too(shared, built):
    (variant,) = (shared.output / "ir" / "model").iterdir()
    (marked,) = (variant / "driver").glob("*-mark_for_compilation.txt")
    assert "wide: farm.cluster = 0" in marked.read_text()
    imported = [path.read_text() for path in variant.glob("shard-*/*-import_to_mlir.mlir")]
    assert sorted('"onnx.MatMul"' in text for text in imported) == [False, True]


def test_the_peak_is_merged_from_the_shards(built):
    memory = built.variant.memory
    assert memory.estimated_peak_bytes == (256 + 1024 + 1024) * KIB + 4  # x, a, b and y
    assert [(tensor.name, tensor.bytes) for tensor in memory.live_at_peak[:2]] == [
        ("a", 1024 * KIB),
        ("b", 1024 * KIB),
    ]
    assert memory.allocated_bytes >= (256 + 1024) * KIB
    for shard in built.variant.shards:
        assert [each.analysis for each in shard.analyses] == [
            "reachability",
            "memory_scheduling",
            "buffer_assignment",
        ]
        assert not any(each.capped for each in shard.analyses)
        assert shard.arena_bytes >= shard.peak_bytes > 0


def test_memory_limit_judges_by_iree_s_allocations(shared, built):
    needed = built.variant.memory.allocated_bytes
    assert shared.build(TWO_SHARDS, **APART, memory_limit=needed).report.ok
    (job,) = shared.build(TWO_SHARDS, **APART, memory_limit=needed - 1).report.jobs
    assert job.status == "failed"
    assert f"{needed:,} bytes" in job.error
    assert '"a" 1,048,576' in job.error


def test_capped_analyses_are_reported_and_the_answer_is_still_right(lab):
    allowances = dict.fromkeys(["reachability", "memory_scheduling", "buffer_assignment"], 0)
    text = "g (float[4] x) => (float[4] y) { a = Exp(x)  b = Neg(x)  y = Add(a, b) }"
    built = lab.build(text, analysis_allowances=allowances, analysis_sampling_rate=1000)
    assert [(each.allowance, each.capped) for each in built.variant.shards[0].analyses] == [(0, True)] * 3
    built.assert_agrees({"x": np.arange(4, dtype=np.float32)})


@pytest.mark.parametrize(
    ("dtype", "shape", "agrees"),
    [
        (1, ("2*s0", "3"), True),
        (1, (None, "3"), True),
        (1, ("2*s0 + 1", "3"), False),
        (1, ("s0", "3"), False),
        (1, ("2*s0",), False),
        (7, ("2*s0", "3"), False),
    ],
)
def test_the_two_sides_of_a_cut_must_agree(dtype, shape, agrees):
    shard = Shard(b"", (), (), (Facts(1, ("2*s0", "3"), None),), 1, "digest")
    unmeasured = {"peak_bytes": None, "arena_bytes": None, "live_at_peak": (), "spending": ()}
    inferred = Inferred(output_types=(dtype,), output_shapes=(shape,), **unmeasured)
    if agrees:
        assert require_agreement(shard, inferred) is None
    else:
        with pytest.raises(FarmError, match="two sides of a cut"):
            require_agreement(shard, inferred)


def test_tuning_times_each_kernels_choices_once_and_keeps_the_fastest(lab):
    weights = ", ".join(str(n % 7) for n in range(48 * 64))
    text = f"g (float[32,48] x) => (float[32,64] y) <float[48,64] w = {{{weights}}}> {{ y = MatMul(x, w) }}"
    listed = lab.build(text, tuning="candidates")
    untuned, *others = listed.variant.shards[0].candidates
    assert listed.report.compiles == 1 and others
    assert {candidate.latency for candidate in (untuned, *others)} == {None}

    tuned = lab.build(text, tuning="tune")
    (shard,) = tuned.variant.shards
    latencies = {candidate.recipe: candidate.latency for candidate in shard.candidates}
    assert len(latencies) > 1 and not tuned.warnings
    assert latencies[shard.recipe] <= latencies[untuned.recipe]
    assert latencies[shard.recipe] * 0.99 <= min(latencies.values())
    tuned.assert_agrees({"x": np.eye(32, 48, dtype=np.float32) * 3})

    # Another model with that block gets the same winner, with no work.
    again = lab.build(text.replace("y", "other"), tuning="tune")
    assert (again.variant.shards[0].recipe, again.report.core_usage.records) == (shard.recipe, ())

    # One with that kernel in another block is not searched.
    fused = lab.build(text.replace("y = MatMul(x, w)", "p = MatMul(x, w)  y = Relu(p)"), tuning="tune")
    assert "each kernel" in [record.recipe for record in tuned.report.core_usage.records]
    assert "each kernel" not in [record.recipe for record in fused.report.core_usage.records]
