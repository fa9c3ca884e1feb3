"""Branches and loops. Their shape rules infer their bodies, whose nodes have records of their own."""

import onnx_ir as ir

from passes.graph.control import before_copies
from passes.ops.record.needs import Needs, at_most, equal, single
from passes.ops.record.op import Op
from passes.ops.record.roles import Kind
from passes.ops.record.traits import T
from passes.ops.record.view import MisfitError, NodeView, describe
from passes.symbolic.expr import Expr
from passes.symbolic.info import DT, Info, Output, known_condition, seen_from_outside, without_shapes


def _if_shape(view: NodeView) -> list[Output]:
    branches = [view.required("then_branch"), view.required("else_branch")]
    if any(len(branch.outputs) != len(view.node.outputs) for branch in branches):
        raise MisfitError("each branch must have as many outputs as the node")
    if (condition := known_condition(view.input(0))) is not None:
        branches = [branches[0 if condition else 1]]
    outcomes = []
    for branch in branches:
        infos = [view.inferrer.info(value) for value in branch.outputs]
        results = [seen_from_outside(info, [branch]) for info in infos]
        outcomes.append(
            [r._replace(elements=None) if i.from_weight else r for i, r in zip(infos, results, strict=True)]
        )
    if len(outcomes) == 1:
        return outcomes[0]
    reason = f"the branches of {describe(view.node)} give different ranks"
    return [_either(first, second, reason) for first, second in zip(*outcomes, strict=True)]


def _if_needs(view: NodeView) -> Needs:
    """One condition."""
    return single(view[0], "the condition")


def _loop_shape(view: NodeView) -> list[Output]:
    body: ir.Graph = view.required("body")
    states = [_state(view.input(index)) for index in range(2, len(view.inputs))]
    if len(body.inputs) < 2:
        raise MisfitError("its body must take the iteration number and the condition")
    # onnxruntime makes these two scalars, unless the body declares them otherwise.
    counter, going = (
        [1] if value.shape is not None and len(value.shape) else [] for value in body.inputs[:2]
    )
    seeds = [Output(DT.INT64, counter), Output(DT.BOOL, [Expr.of(dim) for dim in going]), *states]
    outputs = _iterate(view, body, seeds, {i: i - 1 for i in range(1, len(seeds))})
    stacked = outputs[1 + len(states) :]
    if not stacked:
        return seeds[2:]
    count = _trip_count(view, body)
    if count is None or not view.nonnegative(count - 1):
        stacked = list(map(_if_never_run, stacked, body.outputs[1 + len(states) :]))
    count = view.fresh(0, len(states)) if count is None and len(view.node.outputs) > len(states) else count
    return seeds[2:] + [_stacked(result, count, 0, view) for result in stacked]


def _if_never_run(result: Output, output: ir.Value) -> Output:
    """With no iteration, onnxruntime takes a scan output's dims from the body's type, and 0 for the unknown ones."""
    if result.shape is None:
        return result
    stated = output.shape if output.shape is not None and len(output.shape) == len(result.shape) else None
    dims = [
        dim if stated and isinstance(size := stated[axis], int) and dim == Expr.of(size) else None
        for axis, dim in enumerate(result.shape)
    ]
    return result._replace(shape=dims)


def _trip_count(view: NodeView, body: ir.Graph) -> Expr | None:
    limit = view.input(0).integers() if view.has(0) else None
    if not limit or (view.has(1) and not known_condition(view.input(1))):
        return None
    condition = before_copies(body.outputs[0])
    if condition is body.inputs[1] or known_condition(view.inferrer.info(condition)):
        return view.extremum("max", [limit[0], 0])
    return None


def _loop_needs(view: NodeView) -> Needs:
    """One count and one condition."""
    yield from single(view[0], "the count")
    yield from single(view[1], "the condition")


def _scan_shape(view: NodeView) -> list[Output]:
    if view.opset < 9:
        return view.declared("no rule covers Scan before opset 9")
    scanned = view.required("num_scan_inputs")
    state_count = len(view.inputs) - scanned
    seeds = [_state(view.input(index)) for index in range(state_count)]
    count = None
    for index, axis in enumerate(view.attribute("scan_input_axes", [0] * scanned), state_count):
        info = view.input(index)
        if info.shape is None:
            seeds.append(_state(info))
        else:
            shape = list(info.shape)
            count = shape.pop(view.axis(axis, len(shape)))
            seeds.append(Output(info.dtype, shape))
    outputs = _iterate(view, view.required("body"), seeds, {i: i for i in range(state_count)})
    stacked = outputs[state_count:]
    axes = view.attribute("scan_output_axes", [0] * len(stacked))
    return seeds[:state_count] + [
        _stacked(r, count, axis, view) for r, axis in zip(stacked, axes, strict=False)
    ]


def _scan_needs(view: NodeView) -> Needs:
    """Inputs of one length, above 0."""
    scanned = list(view)[-view.attribute("num_scan_inputs") :]
    axes = view.attribute("scan_input_axes", [0] * len(scanned))
    lengths = [shape[axis] for shape, axis in zip(scanned, axes, strict=True)]
    for length in lengths:
        yield from equal(lengths[0], length, "the inputs that it scans must have one length")
    yield from at_most(1, lengths[0], "the inputs that it scans must have a length above 0")


def _iterate(view: NodeView, body: ir.Graph, seeds: list[Output], carried: dict[int, int]) -> list[Output]:
    """Widens `seeds` until they hold in every iteration. `carried` maps a body input to its next value."""
    if len(seeds) != len(body.inputs) or any(index >= len(body.outputs) for index in carried.values()):
        raise MisfitError("its operands do not match its body's inputs and outputs")
    reason = f"the rank changes between the iterations of {describe(view.node)}"
    while True:
        outputs = [seen_from_outside(info, [body]) for info in view.inferrer.infer_body(body, seeds)]
        stable = True
        for index, source in carried.items():
            widened = _either(seeds[index], outputs[source], reason)
            stable &= widened.shape == (None if (old := seeds[index].shape) is None else list(old))
            seeds[index] = widened
        if stable:
            return outputs


def _either(first: Output, second: Output, reason: str) -> Output:
    """What holds for a value that may be either."""
    dtype, container = first.dtype or second.dtype, without_shapes(first.container or second.container)
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return Output(dtype, None, reason=first.reason or second.reason or reason, container=container)
    return Output(dtype, [a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)])


def _state(info: Info) -> Output:
    return Output(info.dtype, info.shape, reason=info.reason, container=without_shapes(info.container))


def _stacked(result: Output, count: Expr | None, axis: int, view: NodeView) -> Output:
    if result.shape is None:
        return Output(result.dtype, None, reason=result.reason)
    shape = list(result.shape)
    shape.insert(view.axis(axis, len(shape) + 1), count)
    return Output(result.dtype, shape)


_CONTROL = T.CONTROL | T.EXACT

RECORDS = (
    Op("If", _if_shape, _if_needs, _CONTROL | T.SIZED, steering=(0,)),
    Op("Loop", _loop_shape, _loop_needs, _CONTROL | T.SIZED, steering=(0, 1), values={0: Kind.COUNT}),
    Op("Scan", _scan_shape, _scan_needs, _CONTROL),
)
