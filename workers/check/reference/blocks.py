"""Has onnxruntime compute attention for a block of queries at a time, so that it never holds all the scores.

The farm's kernel does not hold them either. For 32,768 tokens they would take 4 GB a head.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

import onnx
import onnx_ir as ir
from onnx import TensorProto, helper

from passes.ops import NodeView, Trait, record_of
from passes.shapes import Expr, ShapeAnalysis
from workers.check.reading.cost import bytes_of, hidden_scores
from workers.check.reading.sizes import Sizes
from workers.check.reference.editing import Nodes, only_for, standard_opset

_LARGE_BYTES, _BLOCK_BYTES = 64 << 20, 8 << 20
_TIMES_AN_END = 4
"""A tensor is large only if it is also so many times larger than each of the shard's inputs and results."""
_LEAST_OPSET = 13
_ROWS = -2


def in_blocks(
    graph: bytes,
    model: ir.Model,
    shapes: ShapeAnalysis,
    inputs: int,
    sizes: Sizes,
    types: dict[str, ir.DataType],
    uncut: Collection[str] = (),
) -> bytes:
    """`graph`, with a Loop for each node that makes a small tensor from large ones, row by row.

    `model` is `graph`, parsed, and its first `inputs` are no weights. What is large is judged at these sizes.
    The values that it adds join `types`, so that they are rounded and widened like the others.
    The nodes named in `uncut` stay as they are.
    """
    known = defaultdict(lambda: 1, sizes)

    def size(value: ir.Value) -> int:
        return bytes_of(value, shapes).evaluate(known)

    ends = (*model.graph.inputs[:inputs], *model.graph.outputs)
    limit = max(_LARGE_BYTES, _TIMES_AN_END * max(map(size, ends), default=0))
    held = {n: max(size(n.outputs[0]), 4 * hidden_scores(n, shapes).evaluate(known)) for n in model.graph}
    if max(held.values(), default=0) <= limit:
        return graph
    cut = {node: places for node in model.graph if (places := _cut_operands(node, shapes)) is not None}
    cut = {node: places for node, places in cut.items() if node.name not in uncut}
    large = {node.outputs[0] for node in cut if size(node.outputs[0]) > limit}
    bodies = {node: _behind(node, cut, large) for node in cut if node.outputs[0] not in large}
    bodies = {last: body for last, body in bodies.items() if max(map(held.__getitem__, body)) > limit}
    while True:  # A tensor that some other node reads whole is made anyway.
        inside = {node for body in bodies.values() for node in body}
        whole = {
            node
            for node in inside - bodies.keys()
            if any(use.node not in inside or use.idx not in cut[use.node] for use in node.outputs[0].uses())
        }
        if not whole:
            break
        bodies = {last: body for last, body in bodies.items() if whole.isdisjoint(body)}
    proto = onnx.load_from_string(graph)
    if standard_opset(proto) < _LEAST_OPSET:
        return graph
    protos = dict(zip(model.graph, proto.graph.node, strict=True))
    nodes: list[onnx.NodeProto] = []
    for node in model.graph:
        if body := bodies.get(node):
            rows = shapes.view(node).result()[_ROWS].evaluate(known)
            block = max(rows * _BLOCK_BYTES // max(map(held.__getitem__, body)), 1)
            nodes += _loop([(protos[each], cut[each]) for each in body], block, shapes.view(node), types)
        else:
            nodes.append(protos[node])
    proto.graph.MergeFrom(onnx.GraphProto(node=nodes))
    del proto.graph.node[: len(protos)]
    only_for(proto.graph)
    return proto.SerializeToString()


def _behind(last: ir.Node, cut: dict[ir.Node, list[int]], large: set[ir.Value]) -> list[ir.Node]:
    """The node, and before it those that make its large operands."""
    found, pending = {last}, [last]
    while pending:
        node = pending.pop()
        makers = {value.producer() for place in cut[node] if (value := node.inputs[place]) in large and value}
        pending += [maker for maker in makers - found if maker]
        found.update(pending)
    return [node for node in cut if node in found]


def _cut_operands(node: ir.Node, shapes: ShapeAnalysis) -> list[int] | None:
    """The places of the operands of which a block of the result needs only the same rows. None for any other op."""
    op, given = node.op_type, shapes.view(node)
    if any(value.name for value in node.outputs[1:]) or len(result := given.result()) < 2:
        return None
    last = (-1, len(result) - 1)
    places: Sequence[int] = ()
    if node.domain:
        is_plain = op == "MultiHeadAttention" and len(given[4]) < 3 and not given.attribute("unidirectional")
        places = (0, 5) if is_plain else ()
    elif op == "Attention":
        places = () if any(node.inputs[4:]) else (0, 3)
    elif record_of(node).has(Trait.ELEMENTWISE):
        places = range(len(node.inputs))
    elif op == "MatMul" or (op == "Softmax" and given.attribute("axis", -1) in last):
        places = (0,) if op == "Softmax" or min(len(given[0]), len(given[1])) > 1 else ()
    elif record_of(node).has(Trait.REDUCES) and given.attribute("keepdims", 1):
        axes = given.numbers(1) or given.attribute("axes", ())
        places = (0,) if len(axes) == 1 and axes[0] in last else ()
    rows = {place: given[place][_ROWS] for place in places if len(given[place]) > 1}
    cut = [place for place, dim in rows.items() if dim != Expr.of(1)]
    return cut if cut and all(rows[place] == result[_ROWS] for place in cut) else None


def _loop(
    body: Sequence[tuple[onnx.NodeProto, list[int]]],
    block: int,
    last: NodeView,
    types: dict[str, ir.DataType],
) -> Nodes:
    result = body[-1][0].output[0]
    outer, inner = Nodes(f"{result}.blocks"), Nodes(f"{result}.block")
    turn, going, going_on = (f"{result}.{name}" for name in ("turn", "going", "going_on"))
    step, axis = outer.integers(block), outer.integers(_ROWS)
    rows = outer.op("Gather", outer.op("Shape", body[0][0].input[body[0][1][0]]), axis)
    start = inner.op("Mul", turn, step)
    made = {node.output[0] for node, _ in body}
    # Every block has one size, so the last may repeat the last row. The repeats are dropped.
    picked = inner.op(
        "Min",
        inner.op(
            "Add", start, inner.op("Range", *(inner.scalar(TensorProto.INT64, n) for n in (0, block, 1)))
        ),
        inner.op("Sub", rows, inner.integers(1)),
    )
    for source, places in body:
        node = onnx.NodeProto()
        node.CopyFrom(source)
        for place in places:
            if node.input[place] not in made:
                node.input[place] = inner.op("Gather", node.input[place], picked, axis=_ROWS)
                types[node.input[place]] = types[source.input[place]]
        _spell_out_causality(node, picked, inner, last, types)
        inner.append(node)
    inner[-1].output[0], types[f"{result}.part"] = f"{result}.part", types[result]
    inner.op("Identity", going, into=going_on)
    graph = helper.make_graph(
        inner,
        "block",
        [
            helper.make_tensor_value_info(turn, TensorProto.INT64, []),
            helper.make_tensor_value_info(going, TensorProto.BOOL, []),
        ],
        [
            helper.make_tensor_value_info(going_on, TensorProto.BOOL, []),
            onnx.ValueInfoProto(name=f"{result}.part"),
        ],
    )
    turns = outer.op("Div", outer.op("Add", rows, outer.integers(block - 1)), step)
    stacked = outer.op("Loop", turns, outer.scalar(TensorProto.BOOL, 1), body=graph)
    rank = len(last.result())
    beside = outer.op("Transpose", stacked, perm=[*range(1, rank - 1), 0, rank - 1, rank])
    width = outer.op("Gather", outer.op("Shape", stacked), outer.integers(-1))
    joined = outer.op(
        "Reshape", beside, outer.op("Concat", outer.integers(*[0] * (rank - 2), -1), width, axis=0)
    )
    outer.op("Slice", joined, outer.integers(0), rows, axis, into=result)
    return outer


def _spell_out_causality(
    node: onnx.NodeProto, rows: str, nodes: Nodes, given: NodeView, types: dict[str, ir.DataType]
) -> None:
    """The op would take each block's first query for the first token, so it gets a mask instead."""
    causal = next((each for each in node.attribute if each.name == "is_causal" and each.i), None)
    if causal is None:
        return
    causal.i = 0
    node.input.extend([""] * (4 - len(node.input)))
    keyed = nodes.op("Shape", node.input[3] or node.input[1])
    length = nodes.op("Gather", keyed, nodes.scalar(TensorProto.INT64, -1 if node.input[3] else _ROWS))
    keys = nodes.op("Range", nodes.scalar(TensorProto.INT64, 0), length, nodes.scalar(TensorProto.INT64, 1))
    seen = nodes.op("LessOrEqual", keys, nodes.op("Unsqueeze", rows, nodes.integers(1)))
    if not node.input[3]:
        node.input[3] = seen
    elif given.dtype(3) == ir.DataType.BOOL:
        node.input[3] = nodes.op("And", seen, node.input[3])
    else:
        sides = (nodes.scalar(TensorProto.FLOAT, number) for number in (0.0, float("-inf")))
        hiding = nodes.op("Where", seen, *sides)
        bias = nodes.op("Add", hiding, nodes.op("Cast", node.input[3], to=TensorProto.FLOAT))
        dtype = given.dtype(3) or ir.DataType.UNDEFINED
        types[name := nodes.op("Cast", bias, to=int(dtype))] = dtype
        node.input[3] = name
