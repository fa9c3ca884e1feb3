"""Valid ONNX models of exactly `n` nodes in three shapes, for measuring how passes scale.

Each has one float input, `x` [batch_size, 16], and every value has that shape. No node is dead. Only the
inputs and outputs carry a shape, so shape inference has all its work to do.
"""

import random

import onnx_ir as ir

OPSET = 18
_UNARY = ("Relu", "Tanh", "Neg", "Sigmoid", "Abs")
_BINARY = ("Add", "Mul", "Sub", "Max")


def chain(n: int) -> ir.Model:
    """One path: as deep as a graph can be."""
    nodes: list[ir.Node] = []
    x = last = _declare(ir.Value(name="x"))
    for index in range(n):
        last = _append(nodes, _UNARY[index % len(_UNARY)], last)
    return _model("chain", x, nodes)


def fan(n: int) -> ir.Model:
    """One node read by all the others, which one Sum joins: as wide as a graph can be."""
    if n < 3:
        raise ValueError(f"a fan needs at least 3 nodes, not {n}")
    nodes: list[ir.Node] = []
    x = _declare(ir.Value(name="x"))
    root = _append(nodes, "Relu", x)
    branches = [_append(nodes, _UNARY[index % len(_UNARY)], root) for index in range(n - 2)]
    _append(nodes, "Sum", *branches)
    return _model("fan", x, nodes)


def random_graph(n: int, seed: int = 0) -> ir.Model:
    """Mostly short edges, as in real models; half of the nodes have a second operand, often from far back."""
    rng = random.Random(seed)
    nodes: list[ir.Node] = []
    values = [_declare(ir.Value(name="x"))]

    def recent() -> ir.Value:
        return rng.choice(values[-4:])

    for _ in range(n):
        if rng.random() < 0.5:
            values.append(_append(nodes, rng.choice(_UNARY), recent()))
        else:
            second = rng.choice(values) if rng.random() < 0.25 else recent()
            values.append(_append(nodes, rng.choice(_BINARY), recent(), second))
    return _model("random", values[0], nodes)


def _append(nodes: list[ir.Node], op_type: str, *inputs: ir.Value) -> ir.Value:
    output = ir.Value(name=f"v{len(nodes)}")
    nodes.append(ir.Node("", op_type, inputs, outputs=[output], name=f"n{len(nodes)}"))
    return output


def _declare(value: ir.Value) -> ir.Value:
    value.type = ir.TensorType(ir.DataType.FLOAT)
    value.shape = ir.Shape(["batch_size", 16])
    return value


def _model(name: str, x: ir.Value, nodes: list[ir.Node]) -> ir.Model:
    outputs = [_declare(node.outputs[0]) for node in nodes if not node.outputs[0].uses()]
    return ir.Model(ir.Graph([x], outputs, nodes=nodes, opset_imports={"": OPSET}, name=name), ir_version=8)
