"""Changes a graph so that onnxruntime gives ONNX's answer for it, on any CPU."""

from collections.abc import Mapping

import onnx
from onnx import TensorProto, numpy_helper

from passes.ops import Trait, record_of
from workers.check.reference.editing import Nodes, all_nodes, bodies, replace_nodes
from workers.check.reference.exact_products import make_products_exact

_TYPE_ATTRIBUTES = ("dtype", "output_datatype", "output_dtype")


def adapt(graph: onnx.GraphProto, types: Mapping[str, int]) -> None:
    """In place. `types` has the element type of each value, by name."""
    if TensorProto.BFLOAT16 in types.values():
        replace_nodes(graph, lambda node: _in_float32(node, types))
    make_products_exact(graph, types)
    clear_unused_rows(graph)


def clear_unused_rows(graph: onnx.GraphProto) -> None:
    """After a sliding cache's last token, onnxruntime leaves whatever its memory held. The farm's code gives 0."""
    replace_nodes(graph, _with_cleared_caches)


def _with_cleared_caches(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    settings = {each.name: each.i for each in node.attribute} if node.op_type == "GroupQueryAttention" else {}
    if not settings.get("sliding_window_cache") or len(node.output) < 3:
        return [node]
    nodes, window = Nodes(f"{node.output[0]}.cleared"), settings.get("local_window_size", -1)
    op, (zero, one, two, reach) = (
        nodes.op,
        (nodes.scalar(TensorProto.INT64, n) for n in (0, 1, 2, window - 1)),
    )
    last = op("Reshape", op("Cast", node.input[5], to=TensorProto.INT64), nodes.integers(-1, 1, 1, 1))
    room = op("Gather", op("Shape", node.input[3]), two)
    rows = op("Reshape", op("Range", zero, room, one), nodes.integers(-1, 1))
    run = op("Max", op("Sub", room, reach), one)
    dropped = op("Mul", op("Div", op("Max", op("Sub", last, reach), zero), run), run)
    is_unused = op("Greater", op("Add", rows, dropped), last)
    for place, name in ((place, node.output[place]) for place in (1, 2) if node.output[place]):
        node.output[place] = f"{name}.uncleared"
        op("Where", is_unused, op("CastLike", zero, node.input[3]), node.output[place], into=name)
    return [node, *nodes]


def has_bfloat16(graph: onnx.GraphProto) -> bool:
    """Whether an input, a weight or a cast brings it in."""
    cast = (each.i for node in all_nodes(graph) for each in node.attribute if each.name == "to")
    given = (value.type.tensor_type.elem_type for value in graph.input)
    return TensorProto.BFLOAT16 in {*given, *(tensor.data_type for tensor in graph.initializer), *cast}


def _in_float32(node: onnx.NodeProto, types: Mapping[str, int]) -> list[onnx.NodeProto]:
    """onnxruntime can move bfloat16, but hardly compute with it. So an op gets float32, and its result is rounded."""
    is_narrow = {name: types.get(name) == TensorProto.BFLOAT16 for name in (*node.input, *node.output)}
    if record_of(node).has(Trait.TAKES_BFLOAT16) or bodies(node) or not any(is_narrow.values()):
        return [node]
    stem = "".join(node.output)
    before, after = Nodes(f"{stem}.widened"), Nodes(f"{stem}.narrowed")
    node.input[:] = [before.op("Cast", n, to=TensorProto.FLOAT) if is_narrow[n] else n for n in node.input]
    for place, name in enumerate(node.output):
        if is_narrow[name]:
            node.output[place] = f"{name}.wide"
            after.op("Cast", node.output[place], to=TensorProto.BFLOAT16, into=name)
    for each in node.attribute:
        if each.name in _TYPE_ATTRIBUTES and each.i == TensorProto.BFLOAT16:
            each.i = TensorProto.FLOAT
        elif each.t.data_type == TensorProto.BFLOAT16:
            each.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(each.t).astype("float32")))
    return [*before, node, *after]
