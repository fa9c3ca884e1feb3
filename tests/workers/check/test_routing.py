"""The check of a mixture of experts sees each fault of routing, and none in code that is right."""

import numpy as np
import onnx
import pytest

from tests.harness.building import parse
from tests.workers.check.drawing.test_valid_inputs import tried
from tests.workers.check.impostors import Compiler, outcome
from workers.check.drawing.values import Style

EXPERTS = 128


def mixture():
    model = parse(
        f"""g (float[n,32] x, float[n,{EXPERTS}] scores) => (y) {{
        y = com.microsoft.QMoE<k = 4, activation_type = "swiglu", swiglu_fusion = 1, swiglu_limit = 7.0,
            block_size = 16>(x, scores, up, up_scales, bias, down, down_scales) }}""",
        com_microsoft=1,
    )
    shapes = {"up": (32, 16), "up_scales": (32, 2), "bias": (32,), "down": (32, 8), "down_scales": (32, 1)}
    for name, shape in shapes.items():
        zeros = np.zeros((EXPERTS, *shape), np.uint8 if name in ("up", "down") else np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(zeros, name))
    return model


def changed(name, **value):
    def fault(node, _):
        next(each for each in node.attribute if each.name == name).MergeFrom(onnx.AttributeProto(**value))

    return fault


def reversed_experts(*places):
    def fault(node, nodes):
        for place in places:
            backwards = nodes.integers(*reversed(range(EXPERTS)))
            node.input[place] = nodes.op("Gather", node.input[place], backwards, axis=int(place == 1))

    return fault


FAULTS = {
    "one expert too few": changed("k", i=3),
    "no limit": changed("swiglu_limit", f=np.inf),
    "another expert's scales": reversed_experts(6),
    "another expert's bias": reversed_experts(4),
    "the first of equal scores wins": reversed_experts(1, 2, 3, 4, 5, 6),
}


def test_right_code_passes():
    assert outcome(Compiler().verdict(mixture())) == "passed"


def test_experts_get_one_token_and_several_even_when_the_tokens_are_few():
    scores = [trial.inputs[1] for trial in tried(mixture()) if trial.style is Style.ORDINARY]
    counts = {count for each in scores for count in np.bincount(np.argsort(each)[:, -4:].ravel())}
    assert counts >= {1, 2, 3, 4} and max(map(len, scores)) < 10


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found(fault):
    assert outcome(Compiler("QMoE", FAULTS[fault]).verdict(mixture())) == "mismatch"
