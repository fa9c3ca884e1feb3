"""Rules for If, Loop and Scan, which infer their bodies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import onnx_ir as ir

from passes.shapes.builtin import declared, without_shapes
from passes.shapes.call import Call, MisfitError, describe
from passes.symbolic.expr import Expr
from passes.symbolic.info import DT, Info, Ratio, Result, known_condition

if TYPE_CHECKING:
    from passes.shapes.inference import Inference


def seen_from_outside(info: Info | None, bodies: Sequence[ir.Graph]) -> Result:
    """Drops what rests on symbols made within `bodies`, which differ from one run of a body to the next."""
    if info is None:
        return Result(None, None, reason="it is an omitted operand")
    inside = {*bodies, *(graph for body in bodies for graph in body.subgraphs())}

    def escapes(item: object) -> bool:
        item = item.top if isinstance(item, Ratio) else item
        symbols = item.symbols() if isinstance(item, Expr) else ()
        return any(symbol.source is not None and symbol.source.graph in inside for symbol in symbols)

    shape = None if info.shape is None else [None if escapes(dim) else dim for dim in info.shape]
    elements = None if info.elements is None else [None if escapes(e) else e for e in info.elements]
    return Result(info.dtype, shape, elements, info.reason, without_shapes(info.container))


def _either(first: Result, second: Result, reason: str) -> Result:
    """What holds for a value that may be either."""
    dtype, container = first.dtype or second.dtype, without_shapes(first.container or second.container)
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return Result(dtype, None, reason=first.reason or second.reason or reason, container=container)
    return Result(dtype, [a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)])


def _if(call: Call, inference: Inference) -> list[Result]:
    branches = [call.required("then_branch"), call.required("else_branch")]
    if any(len(branch.outputs) != len(call.node.outputs) for branch in branches):
        raise MisfitError("each branch must have as many outputs as the node")
    if (condition := known_condition(call.input(0))) is not None:
        branches = [branches[0 if condition else 1]]
    outcomes = []
    for branch in branches:
        infos = [inference.info(value) for value in branch.outputs]
        results = [seen_from_outside(info, [branch]) for info in infos]
        outcomes.append(
            [r._replace(elements=None) if i.from_weight else r for i, r in zip(infos, results, strict=True)]
        )
    if len(outcomes) == 1:
        return outcomes[0]
    reason = f"the branches of {describe(call.node)} give different ranks"
    return [_either(first, second, reason) for first, second in zip(*outcomes, strict=True)]


def _iterate(
    call: Call, inference: Inference, body: ir.Graph, seeds: list[Result], carried: dict[int, int]
) -> list[Result]:
    """Widens `seeds` until they hold in every iteration. `carried` maps a body input to its next value."""
    if len(seeds) != len(body.inputs) or any(index >= len(body.outputs) for index in carried.values()):
        raise MisfitError("its operands do not match its body's inputs and outputs")
    reason = f"the rank changes between the iterations of {describe(call.node)}"
    while True:
        for graph in (body, *body.subgraphs()):
            for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
                inference.infos.pop(value, None)
        for value, seed in zip(body.inputs, seeds, strict=True):
            inference.infos[value] = inference.settle(value, seed)
        outputs = [seen_from_outside(inference.info(value), [body]) for value in body.outputs]
        stable = True
        for index, source in carried.items():
            widened = _either(seeds[index], outputs[source], reason)
            stable &= widened.shape == (None if (old := seeds[index].shape) is None else list(old))
            seeds[index] = widened
        if stable:
            return outputs


def _state(info: Info) -> Result:
    return Result(info.dtype, info.shape, reason=info.reason, container=without_shapes(info.container))


def _stacked(result: Result, count: Expr | None, axis: int, call: Call) -> Result:
    if result.shape is None:
        return Result(result.dtype, None, reason=result.reason)
    shape = list(result.shape)
    shape.insert(call.axis(axis, len(shape) + 1), count)
    return Result(result.dtype, shape)


def _loop(call: Call, inference: Inference) -> list[Result]:
    body: ir.Graph = call.required("body")
    states = [_state(call.input(index)) for index in range(2, len(call.inputs))]
    if len(body.inputs) < 2:
        raise MisfitError("its body must take the iteration number and the condition")
    # onnxruntime makes these two scalars, unless the body declares them otherwise.
    counter, going = (
        [1] if value.shape is not None and len(value.shape) else [] for value in body.inputs[:2]
    )
    seeds = [Result(DT.INT64, counter), Result(DT.BOOL, [Expr.of(dim) for dim in going]), *states]
    outputs = _iterate(call, inference, body, seeds, {i: i - 1 for i in range(1, len(seeds))})
    stacked = outputs[1 + len(states) :]
    if not stacked:
        return seeds[2:]
    count = _trip_count(call, inference, body)
    if count is None or not call.nonnegative(count - 1):
        stacked = list(map(_if_never_run, stacked, body.outputs[1 + len(states) :]))
    count = call.fresh(0, len(states)) if count is None and len(call.node.outputs) > len(states) else count
    return seeds[2:] + [_stacked(result, count, 0, call) for result in stacked]


def _if_never_run(result: Result, output: ir.Value) -> Result:
    """With no iteration, onnxruntime takes a scan output's dims from the body's type, and 0 for the unknown ones."""
    if result.shape is None:
        return result
    stated = output.shape if output.shape is not None and len(output.shape) == len(result.shape) else None
    dims = [
        dim if stated and isinstance(size := stated[axis], int) and dim == Expr.of(size) else None
        for axis, dim in enumerate(result.shape)
    ]
    return result._replace(shape=dims)


def _trip_count(call: Call, inference: Inference, body: ir.Graph) -> Expr | None:
    limit = call.input(0).integers() if call.has(0) else None
    if not limit or (call.has(1) and not known_condition(call.input(1))):
        return None
    condition = body.outputs[0]
    while (node := condition.producer()) is not None and node.op_type == "Identity" and node.inputs[0]:
        condition = node.inputs[0]
    if condition is body.inputs[1] or known_condition(inference.info(condition)):
        return call.extremum("max", [limit[0], 0])
    return None


def _scan(call: Call, inference: Inference) -> list[Result]:
    if call.opset < 9:
        return declared(call, "no rule covers Scan before opset 9")
    scanned = call.required("num_scan_inputs")
    state_count = len(call.inputs) - scanned
    seeds = [_state(call.input(index)) for index in range(state_count)]
    count = None
    for index, axis in enumerate(call.attr("scan_input_axes", [0] * scanned), state_count):
        info = call.input(index)
        if info.shape is None:
            seeds.append(_state(info))
        else:
            shape = list(info.shape)
            count = shape.pop(call.axis(axis, len(shape)))
            seeds.append(Result(info.dtype, shape))
    outputs = _iterate(call, inference, call.required("body"), seeds, {i: i for i in range(state_count)})
    stacked = outputs[state_count:]
    axes = call.attr("scan_output_axes", [0] * len(stacked))
    return seeds[:state_count] + [
        _stacked(r, count, axis, call) for r, axis in zip(stacked, axes, strict=False)
    ]


RULES: dict[str, Callable[[Call, Inference], list[Result]]] = {"If": _if, "Loop": _loop, "Scan": _scan}
