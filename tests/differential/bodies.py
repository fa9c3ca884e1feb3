"""Moves that put steps into an If, a Loop, a Scan or a function."""

import numpy as np
from onnx import helper

from tests.differential import moves
from tests.differential.draft import FEEDS, Step, Tensor, onnx_type, require

_SHAPE_KEEPING = (moves.unary, moves.binary, moves.binary, moves.activation, moves.where)
_TRIES = 12


def branch(d):
    x = moves.image(d) if d.chance(0.2) else d.pick()
    condition = _condition(d)
    options = [*_SHAPE_KEEPING, moves.cut, moves.reduce, *[lambda d: moves.pool(d, x)] * 5 * (x.rank > 2)]
    options += [branch] if d.chance(0.1) else []
    (yes, first), (no, second) = (
        _chain(d, [x], options, lambda t: (t.dtype, t.rank) == (x.dtype, x.rank)) for _ in "ab"
    )
    bodies = {"then_branch": _body(first, [], [yes]), "else_branch": _body(second, [], [no])}
    runs = [(yes if condition.runs[feed][0].item() else no).runs[feed] for feed in range(FEEDS)]
    return _hold(d, "If", [condition], first + second, [runs], **bodies)[0]


def _condition(d):
    """A flag, a size, or a number that only one value in thousands would equal."""
    if d.chance(0.3):
        return d.input(bool, [], arrays=[np.array(each) for each in (True, False, d.chance(0.5))])
    if d.chance(0.5):
        return d.op(d.choose("Greater", "Less", "Equal"), moves.size(d), d.constant([d.choose(1, 4, 19)]))
    rare = d.choose(16000, 44100, -7)
    rate = d.input(np.int64, [], arrays=[np.array(each) for each in (rare, 8000, rare)])
    return d.op("Equal", rate, d.constant(rare))


def loop(d):
    x = d.pick("fi")
    trips = [d.below(4) for _ in range(FEEDS)] if d.chance(0.5) else [d.below(4, 1)] * FEEDS
    count = (
        d.constant(trips[0])
        if len(set(trips)) == 1
        else d.input(np.int64, [], arrays=list(map(np.array, trips)))
    )
    state = Tensor(d.name(), x.runs)
    result, steps = _chain(d, [state], _SHAPE_KEEPING, lambda t: (t.dtype, t.shapes) == (x.dtype, x.shapes))
    history = [x.runs, *_iterate(d, steps, state, result, max(*trips, 1))]
    counter, going, goes_on = d.tensor([0] * FEEDS), d.tensor([True] * FEEDS), d.tensor([True] * FEEDS)
    copy = Tensor(d.name(), result.runs)
    is_stacked = min(trips) > 0 and d.chance(0.3)
    body = _body(
        steps, [counter.info([]), going.info([]), state.info()], [goes_on, result, *[copy] * is_stacked]
    )
    body.node.append(helper.make_node("Identity", [going.name], [goes_on.name]))
    results = [[history[trips[feed]][feed] for feed in range(FEEDS)]]
    if is_stacked:
        body.node.append(helper.make_node("Identity", [result.name], [copy.name]))
        results.append([_stacked(history[1 : trips[feed] + 1], feed) for feed in range(FEEDS)])
    condition = d.constant(True)
    return _hold(
        d, "Loop", [count, condition if trips[0] == 2 else None, x], steps, results, own=[state], body=body
    )[-1]


def scan(d):
    x = d.pick("fi", range(1, 4))
    require(x.dims[0] and x.dims[0] <= 5)
    rows = [[[np.asarray(each[row]) for each in run] for run in x.runs] for row in range(x.dims[0])]
    start = d.op("Gather", x, d.constant(0))
    state, row = Tensor(d.name(), start.runs), Tensor(d.name(), rows[0])
    first = len(d.steps)
    mixed = d.op(d.choose("Add", "Max", "Sub"), state, row)
    result, steps = _chain(
        d, [mixed], _SHAPE_KEEPING, lambda t: (t.dtype, t.shapes) == (x.dtype, start.shapes)
    )
    steps.insert(0, d.steps.pop(first))
    history = []
    for row.runs in rows:
        history += _iterate(d, steps, state, result, 1)
    copy = Tensor(d.name(), result.runs)
    body = _body(steps, [state.info(), row.info()], [result, copy])
    body.node.append(helper.make_node("Identity", [result.name], [copy.name]))
    results = [history[-1], [_stacked(history, feed) for feed in range(FEEDS)]]
    return d.choose(
        *_hold(d, "Scan", [start, x], steps, results, own=[state, row], body=body, num_scan_inputs=1)
    )


def call(d):
    """The function may import an older opset, and takes one attribute from its call."""
    options = [*_SHAPE_KEEPING, moves.reduce, moves.along_an_axis, moves.rearrange, moves.use_a_size, branch]
    result, steps = _chain(d, [d.pick()], options + [call] * d.chance(0.3), lambda tensor: True)
    read, nodes = _read_from_outside(steps, []), [node for step in steps for node in step.nodes]
    node = helper.make_node(d.name(), [each.name for each in read], [d.name()], domain="local")
    plain = [each for inner in nodes for each in inner.attribute if each.type != each.GRAPH]
    for attribute in plain[:1]:
        node.attribute.append(attribute)
        node.attribute[0].name = "setting"
        attribute.CopyFrom(type(attribute)(name=attribute.name, type=attribute.type, ref_attr_name="setting"))
    imports = [helper.make_opsetid("", d.opset - d.chance(0.3)), helper.make_opsetid("local", 1)]
    names = [each.name for each in node.attribute]
    d.functions.append(
        helper.make_function("local", node.op_type, node.input, [result.name], nodes, imports, names)
    )
    d.steps.append(Step([node], read, [Tensor(node.output[0], result.runs)]))
    return d.steps[-1].results[0]


def _chain(d, pool, options, accepts):
    """A few moves that start from `pool`. Returns the last result, and the steps, which leave the draft."""
    outer, first = d.pool, len(d.steps)
    d.pool = list(pool)

    def accepted(d):
        made = d.choose(*options)(d)
        require(accepts(made))
        return made

    try:
        wanted = len(pool) + d.below(3, 1)
        for _ in range(_TRIES):
            if len(d.pool) < wanted and (made := d.attempt(accepted)):
                d.pool.append(made)
        require(len(d.pool) > len(pool))
        steps = d.steps[first:]
        del d.steps[first:]
        return d.pool[-1], steps
    finally:
        d.pool = outer


def _iterate(d, steps, state, result, times):
    history = []
    for _ in range(times):
        for step in steps:
            d.run(step)
        state.runs = result.runs
        history.append(result.runs)
    return history


def _stacked(history, feed):
    return [np.stack(arrays) for arrays in zip(*(runs[feed] for runs in history), strict=True)]


def _body(steps, inputs, outputs):
    nodes = [node for step in steps for node in step.nodes]
    declared = [helper.make_tensor_value_info(each.name, onnx_type(each.dtype), None) for each in outputs]
    return helper.make_graph(nodes, "body", inputs, declared)


def _read_from_outside(steps, own):
    made = {*own, *(result for step in steps for result in step.results)}
    return list(dict.fromkeys(each for step in steps for each in step.operands if each not in made))


def _hold(d, op, operands, steps, results, own=(), **attributes):
    tensors = [Tensor(d.name(), runs) for runs in results]
    node = helper.make_node(
        op, [each.name if each else "" for each in operands], [each.name for each in tensors], **attributes
    )
    d.steps.append(Step([node], [*filter(None, operands), *_read_from_outside(steps, own)], tensors))
    return tensors


MOVES = {branch: 3, loop: 1.2, scan: 0.8, call: 2.5}
