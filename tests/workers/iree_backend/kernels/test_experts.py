"""Mixtures of experts, as kernels and as loops, beside onnxruntime."""

import numpy as np
import onnx_ir as ir
import pytest

from passes.shapes import ShapeAnalysis
from tests.harness.emulation import arm_run_module
from tests.workers.iree_backend.kernels.cases import Cases
from tests.workers.iree_backend.kernels.compiled import expected_of, lowered
from tests.workers.iree_backend.kernels.test_families import assert_agree
from workers.check.compare import difference
from workers.iree_backend.kernels import cpus
from workers.iree_backend.stages.refusing import refusal

GATED = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = GATED | {"swiglu_limit": 1.5, "activation_alpha": 1.702, "activation_beta": 1.0}


def mixture(c, tokens=(23,), width=40, inner=24, *, bits=0, block=0, extras="", scores=None, **settings):
    """`extras` may name biases, zero points, mixing weights, float16 and dynamic sizes."""
    dtype, experts = np.float16 if "half" in extras else np.float32, 7 if scores is None else scores.shape[1]
    rows, dims = int(np.prod(tokens)), {0: c.dim()} if "dynamic" in extras else {}
    scores = np.round(c.array((rows, experts)) * 2) if scores is None else scores  # With many ties.
    operands = {0: c.input((*tokens, width), dtype, dims), 1: c.input(scores.shape, dtype, dims, scores)}
    shapes = (inner * (1 + (settings.get("activation_type") == "swiglu")), width), (width, inner)
    for number, (columns, depth) in enumerate(shapes):
        if bits:
            last = (columns, depth // block) if block else (columns,)
            own = [c.array((experts, columns, depth * bits // 8), np.uint8)]
            own += [c.array((experts, *last), dtype) * dtype(3 / 2**bits / depth**0.5)]
            if "zeros" in extras:
                points = c.array((experts, *last[:-1], -(-last[-1] * bits // 8)), np.uint8)
                operands[11 + number] = c.weight(points)
        else:
            own = [c.array((experts, columns, depth), dtype) / dtype(depth**0.5)]
        first = 2 + number * (len(own) + 1)
        own += [c.array((experts, columns), dtype)] * ("biases" in extras)
        operands |= {first + at: c.weight(array) for at, array in enumerate(own)}
    if "mixing" in extras:
        operands[14] = c.input(scores.shape, dtype, dims, c.array(scores.shape) + 1.5)
    if "third" in extras:
        operands[8 if bits else 6] = operands[2]
    settings |= ({"expert_weight_bits": bits} if bits else {}) | ({"block_size": block} if block else {})
    names = [operands.get(place, "") for place in range(max(operands) + 1)]
    c.output(c.op("QMoE" if bits else "MoE", *names, domain="com.microsoft", **({"k": 3} | settings)))


def usual_forms():
    c = Cases(0)
    mixture(c, (7,), extras="biases dynamic", **CLAMPED)
    mixture(c, (2, 9), 160, 96, bits=4, block=32, extras="biases zeros", accuracy_level=4, **GATED)
    return c


def rare_forms():
    c = Cases(1)
    for number, kind in enumerate(("relu", "gelu", "identity")):
        mixture(c, (3, 5), 17, 5, activation_type=kind, normalize_routing_weights=number % 2)
    mixture(c, (1,), 3, 1, k=1, extras="biases", **GATED)
    mixture(c, (200,), 2100, 18, k=7, extras="half biases", **CLAMPED)
    mixture(c, (9,), 44, 20, bits=2, extras="zeros dynamic", activation_type="silu")
    mixture(c, (30,), 304, 48, bits=2, block=16, extras="zeros biases", **CLAMPED)
    mixture(c, (4,), 80, 48, bits=8, block=16, extras="zeros biases", **CLAMPED)
    mixture(c, (4,), 256, 512, bits=4, block=256, accuracy_level=4, **GATED)
    mixture(c, (5,), 1056, 32, bits=4, block=32, extras="half biases", k=2, **GATED)
    for normalises in (0, 1):
        mixture(c, bits=4 << normalises, extras="mixing", normalize_routing_weights=normalises, **GATED)
    return c


def assert_loops_agree(cases, folder, **how):
    expected, code = expected_of(cases.model(), cases.feeds), lowered(cases.model(), kernels=False, **how)
    actual = code.run(folder, cases.feeds)
    for name, label in zip(cases.outputs, cases.labels, strict=True):
        assert (found := difference(actual[name], expected[name])) is None, f"{label}: {found}"


@pytest.mark.parametrize("forms", [usual_forms, pytest.param(rare_forms, marks=pytest.mark.slow)])
def test_on_this_cpu(forms, tmp_path):
    cases = forms()
    assert assert_agree(cases, tmp_path).families.count("product") == 2 * len(cases.outputs)
    assert_loops_agree(cases, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("features", ["avx2 fma f16c", "avx512bw"])
def test_the_tiles_of_each_x86(features, tmp_path):
    assert_agree(usual_forms(), tmp_path, cpu=cpus.CPUS["x86_64"][features])


@pytest.mark.slow
def test_on_aarch64(tmp_path):
    assert_agree(usual_forms(), tmp_path, arm_run_module("cortex-a53"), target="aarch64")


@pytest.mark.parametrize("kernels", [True, False])
def test_hard_scores_spoil_only_their_own_token_and_no_other_expert_is_read(kernels, tmp_path):
    inf, nan, c = np.inf, np.nan, Cases(2)
    plain = [
        [0.0, -0.0, -0.0, -1],
        [-inf, 3, -inf, -inf],
        [-3e38, -1e38, -2e38, -inf],
        [1e-40, 2e-40, 90, -9],
    ]
    scores = np.array([*plain, [1, -nan, 2, 0], [nan, 1, 2, 0], [1, inf, 2, 0], [-inf] * 4], np.float32)
    mixture(c, [len(scores)], 8, 8, scores=np.pad(scores, ((0, 0), (1, 0)), constant_values=-inf), k=2)
    (expected,) = expected_of(c.model(), c.feeds).values()
    for weights in c.weights:  # Those of the first expert, which no token chooses.
        weights.raw_data = np.full(64, nan, np.float32).tobytes() + weights.raw_data[256:]
    (actual,) = lowered(c.model(), kernels=kernels).run(tmp_path, c.feeds).values()
    assert difference(actual[: len(plain)], expected[: len(plain)]) is None
    assert np.isnan(actual[len(plain) :]).all()


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ({"extras": "third"}, "a third product"),
        ({"extras": "third", "bits": 4}, "a third product"),
        ({"activation_type": "swiglu", "swiglu_fusion": 2}, "swiglu_fusion=2"),
        ({"bits": 4, "swiglu_fusion": 1}, "swiglu_fusion=1"),
        ({"use_sparse_mixer": 1, "k": 2}, "use_sparse_mixer=1"),
        ({"activation_type": "geglu"}, "activation_type=geglu"),
        ({"bits": 4, "quant_type": "fp4"}, "quant_type=fp4"),
        ({"bits": 4, "fc2_expert_weight_bits": 8}, "fc2_expert_weight_bits=8"),
        ({"bits": 4, "block": 16}, "must be a multiple of 16"),
        ({"k": 8}, "there must be k experts"),
        ({"k": 0}, "k below 1"),
    ],
)
def test_a_form_that_is_refused(form, reason):
    mixture(c := Cases(0), **form)
    model = ir.serde.deserialize_model(c.model())
    assert reason in refusal(model.graph[0], ShapeAnalysis(model))
