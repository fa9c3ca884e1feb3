"""The short cuts through the compiler must give the very code that the long way gives."""

import random
import subprocess
from collections import Counter

import onnx_ir as ir
import pytest

from farm.targets import resolve_target
from passes.folding import fold_shapes
from passes.runner import PassRunner
from passes.shards import encapsulate
from tests.harness.building import parse
from tests.sweep.cases import all_cases
from tests.sweep.judging import expected_of
from tests.sweep.packs import prepared
from tests.workers.iree_backend.kernels.cases import FAMILIES, Cases
from workers.host.isolation import Sandbox
from workers.inference import open_shard
from workers.iree_backend.compile import front_end
from workers.iree_backend.compile.compiler import Compiler
from workers.iree_backend.compile.recipes import ladder
from workers.iree_backend.lower import lower
from workers.iree_backend.mlir.tools import CPU_ONLY, stock_compiler
from workers.messages.requests import Limits

WEIGHTS = f"<float[4,4] w = {{{', '.join(map(str, range(16)))}}}>"
ALL_KERNELS = f"g (float[n,4] x) => (float[n,4] y) {WEIGHTS} {{ p = MatMul(x, w) y = Relu(p) }}"
STATIC = "g (float[3,4] x, int64[2] i) => (float[2,4] y) { r = Gather(x, i) y = Softplus(r) }"
DYNAMIC = STATIC.replace("[3,4]", "[n,4]")


def imported(proto, ops=()):
    """The MLIR of the first recipe for `ops`, its flags, and whether it is all kernels."""
    model = ir.serde.deserialize_model(proto)
    (use,) = encapsulate(model, fold_shapes(model), [list(model.graph)])
    recipe = ladder(resolve_target("host"), ops, data_tiling=True, extra=())[0]
    lowered = lower(use.shard, open_shard(use.shard)[0], PassRunner(), recipe, resolve_target("host"))
    flags = (*resolve_target("host").flags, *recipe.flags)
    return lowered.to_mlir(), flags, lowered.is_all_kernels


def built(text, flags, all_kernels, executable=None):
    compiler = Compiler(Sandbox(Limits()), PassRunner(), threads=1, executable=executable)
    return compiler.build(text, flags, "s", all_kernels=all_kernels)


@pytest.mark.parametrize("model", [ALL_KERNELS, STATIC], ids=["all kernels", "static"])
def test_gives_the_compilers_own_code_without_inferring_shapes(model):
    text, flags, all_kernels = imported(parse(model), ops=["MatMul"] if model == ALL_KERNELS else [])
    short, short_passes = built(text, (*flags, *CPU_ONLY), all_kernels)
    long, long_passes = built(text, flags, all_kernels, stock_compiler())

    assert all_kernels == (model == ALL_KERNELS)
    assert "ReifyShapeCalculations" in long_passes.keys() - short_passes.keys()
    assert short == long and short.piece.body


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_gives_the_compilers_own_code_for_each_family_of_kernels(family):
    cases = Cases(0)
    for _ in range(2):
        FAMILIES[family](cases)
    text, flags, all_kernels = imported(cases.model(), ops=["MatMul"])
    short, _ = built(text, (*flags, *CPU_ONLY), all_kernels)
    assert short.piece == built(text, flags, all_kernels, stock_compiler())[0].piece


def test_leaves_open_shapes_and_the_users_flags_to_the_compiler():
    static, dynamic = (imported(parse(model))[0] for model in (STATIC, DYNAMIC))
    assert front_end.is_worth_trying(static, ["--iree-opt-level=O2"], all_kernels=False)
    assert not front_end.is_worth_trying(static, ["--iree-torch-allow-non-finites=0"], all_kernels=False)
    assert not front_end.is_worth_trying(dynamic, [], all_kernels=False)
    assert not front_end.in_core_dialects(dynamic, all_kernels=False)


@pytest.mark.parametrize("op", ["Gathering", "Sqrt"], ids=["unknown", "not lowered"])
def test_a_refusal_is_the_compilers_own(op):
    text, flags, _ = imported(parse(STATIC))
    unknown = text.replace('"onnx.Gather"', f'"onnx.{op}"')
    failure, _ = built(unknown, flags, False)
    assert failure == built(unknown, flags, False, stock_compiler())[0]
    assert (failure.kind, failure.culprit, failure.in_lowering) == ("refused", 0, True)


def tidied(module):
    """As the compiler's next passes see it, but for the order of its constants."""
    command = [stock_compiler(), "-", "--compile-to=preprocessing", "--mlir-disable-threading"]
    flags = ["--iree-input-demote-f64-to-f32=false", *resolve_target("host").flags]
    done = subprocess.run([*command, *flags], input=module, capture_output=True)
    lines = done.stdout.splitlines()
    return done.returncode, sorted(lines, key=lambda line: line if b" = arith.constant " in line else b"")


@pytest.mark.slow
def test_agrees_with_the_compilers_front_end_on_every_op():
    by_op = {case.op: case for case in random.Random(0).sample(all_cases(), len(all_cases()))}
    different, counts = [], Counter()
    for case in by_op.values():
        if expected_of(case) is None or isinstance(model := prepared(case), str) or not model.graph.node:
            continue
        try:
            text, flags, _ = imported(model)
        except NotImplementedError:  # It falls back, and never reaches the compiler.
            continue
        if front_end.is_worth_trying(text, flags, all_kernels=False):
            short = Sandbox(Limits()).call(
                lambda text=text: front_end.in_core_dialects(text, all_kernels=False)
            )
            counts[bool(short.value)] += 1
            if short.value and tidied(short.value) != tidied(text.encode()):
                different.append(str(case))
    assert not different and counts[True] > counts[False]
