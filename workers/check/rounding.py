"""Measures how far a graph amplifies rounding, by making each inexact op round at random."""

import onnx
from onnx import TensorProto, helper

from workers.check.exact_products import make_products_exact

_EPSILON = {TensorProto.DOUBLE: 2.0**-52, TensorProto.FLOAT: 2.0**-23, TensorProto.FLOAT16: 2.0**-10}
_ROUNDED_ONCE = frozenset({"Add", "Div", "Mul", "Reciprocal", "Sqrt", "Sub", "Sum"})
_QUANTISING = frozenset({"DynamicQuantizeLinear", "QuantizeLinear"})
_AMPLIFYING = frozenset({"Attention", "FlexAttention", "GRU", "LSTM", "LinearAttention", "RNN", "Tan"})
"""These round early and then amplify, so their first operand is disturbed too."""
_EXACT = frozenset(
    """Abs Cast CastLike Ceil CenterCropPad Clip Compress Concat Constant ConstantOfShape DepthToSpace Dropout
    Expand EyeLike Flatten Floor Gather GatherElements GatherND GlobalMaxPool Hardmax Identity If Loop Max
    MaxPool Min Neg OneHot Pad Range ReduceMax ReduceMin Relu Reshape ReverseSequence Round Scan
    ScatterElements ScatterND Sign Slice SpaceToDepth Split Squeeze Tile TopK Transpose Trilu Unique Unsqueeze
    Where""".split()  # noqa: SIM905
)
_ULPS_OF_A_SUM = 16


def with_random_rounding(model: onnx.ModelProto, types: dict[str, int]) -> bytes:
    """`types` names the values to disturb, with their element types. Each run of the result differs."""
    noisy = onnx.ModelProto()
    noisy.CopyFrom(model)
    make_products_exact(noisy.graph, types)
    nodes = []
    for seed, node in enumerate(noisy.graph.node):
        rounds_within = node.op_type in _QUANTISING or node.op_type in _AMPLIFYING or bool(node.domain)
        if rounds_within and node.input and types.get(node.input[0]) in _EPSILON:
            disturbed = f"{node.output[0]}.disturbed"
            nodes += _disturb(node.input[0], disturbed, types[node.input[0]], 4, seed)
            node.input[0] = disturbed
        nodes.append(node)
        for index, name in enumerate(node.output):
            if node.op_type not in _EXACT and node.op_type not in _QUANTISING and types.get(name) in _EPSILON:
                # Narrow types are summed in float32, and so rounded only once.
                once = node.op_type in _ROUNDED_ONCE or types[name] == TensorProto.FLOAT16
                node.output[index] = f"{name}.exact"
                nodes += _disturb(node.output[index], name, types[name], 1 if once else _ULPS_OF_A_SUM, seed)
    return helper.make_model(
        helper.make_graph(nodes, "noisy", noisy.graph.input, noisy.graph.output, noisy.graph.initializer),
        ir_version=noisy.ir_version,
        opset_imports=noisy.opset_import,
    ).SerializeToString()


def _disturb(source: str, result: str, element_type: int, ulps: int, seed: int) -> list[onnx.NodeProto]:
    reach = _EPSILON[element_type] * ulps  # type: ignore[index]
    noise, cast, factor = (f"{result}.{part}" for part in ("noise", "cast", "factor"))
    draw = {"dtype": TensorProto.DOUBLE, "low": -reach, "high": reach, "seed": float(seed)}
    one = helper.make_tensor("one", TensorProto.DOUBLE, [], [1.0])
    return [
        helper.make_node("RandomUniformLike", [source], [noise], **draw),  # type: ignore[arg-type]
        helper.make_node("Constant", [], [f"{result}.one"], value=one),
        helper.make_node("Add", [noise, f"{result}.one"], [factor]),
        helper.make_node("Cast", [factor], [cast], to=element_type),
        helper.make_node("Mul", [source, cast], [result]),
    ]
