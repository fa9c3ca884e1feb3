"""Seeds the random ops of a model that onnxruntime is about to run."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from farm_runtime.bundle.nodes import all_nodes

if TYPE_CHECKING:
    import onnx

RANDOM = (
    *("Bernoulli", "Dropout", "Multinomial"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
)
SEEDS = 1 << 24
"""A seed is a float, which holds the integers below this exactly."""


def may_be_random(serialised: bytes) -> bool:
    """A quick test that needs no parser."""
    return any(op.encode() in serialised for op in RANDOM)


def seed_random_ops(model: "onnx.ModelProto", seed: Callable[[], int]) -> bool:
    """Leaves the model's own seeds alone. Returns whether it has any random op."""
    found = [node for node in all_nodes(model) if _is_random(node)]
    for node in found:
        if all(attribute.name != "seed" for attribute in node.attribute):
            attribute = node.attribute.add(name="seed")
            if node.op_type == "Dropout":
                attribute.type, attribute.i = attribute.INT, seed()
            else:
                attribute.type, attribute.f = attribute.FLOAT, seed()
    return bool(found)


def _is_random(node: "onnx.NodeProto") -> bool:
    # Only its third operand can turn Dropout on.
    is_on = node.op_type != "Dropout" or any(node.input[2:])
    return node.op_type in RANDOM and node.domain in ("", "ai.onnx") and is_on
