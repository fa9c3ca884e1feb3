"""What the nodes of a graph need of their sizes and indices, by their ops' records, beyond what the shapes prove.

The guards of a module and the inputs of the check both come from here.
"""

from collections.abc import Hashable, Iterator
from weakref import WeakKeyDictionary

import onnx_ir as ir

from passes.ops import Divisor, Need, NodeView, SizeAgreement, record_of
from passes.ops.record.needs import Needs, any_of, at_most, equal, excess
from passes.ops.record.op import NeedsRule
from passes.ops.record.view import MisfitError
from passes.shapes import ShapeAnalysis
from passes.shapes.twins import fingerprint

_known: WeakKeyDictionary[ShapeAnalysis, dict[Hashable, tuple[Need, ...]]] = WeakKeyDictionary()
"""Equal layers have equal needs, and working them out takes longer than cutting the graph does."""


def needs_of(node: ir.Node, shapes: ShapeAnalysis) -> tuple[Need, ...]:
    """Those that the shapes do not prove. There are none if the op is not compiled, or a rank is not known."""
    if (rule := record_of(node).needs) is None:
        return ()
    infos = tuple([None if value is None else shapes.info(value) for value in (*node.inputs, *node.outputs)])
    settings = tuple([(name, fingerprint(attribute)) for name, attribute in node.attributes.items()])
    known, key = _known.setdefault(shapes, {}), (node.domain, node.op_type, len(node.inputs), settings, infos)
    if key not in known:
        has_ranks = all(info is None or info.shape is not None for info in infos[: len(node.inputs) + 1])
        known[key] = _unproved(rule, shapes.view(node)) if has_ranks else ()
    return known[key]


def why_not_compiled(node: ir.Node, shapes: ShapeAnalysis) -> str | None:
    """None if the node's op has a record that covers the node, and whose needs some call can meet."""
    op = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    if not (record := record_of(node)).is_compiled:
        return f"the farm does not compile the op {op}"
    for name, given in node.attributes.items() if record.attributes is not None else ():
        allowed = (record.attributes or {}).get(name, ())
        if allowed is not None and given.value not in allowed:
            return f"{op} is not compiled with {name}={given.value}"
    for need in needs_of(node, shapes):
        if isinstance(need, SizeAgreement) and need.never_holds:
            return f"{op} is not compiled with these sizes: {need.rule or f'{need.left} is not {need.right}'}"
    return None


def _unproved(rule: NeedsRule, view: NodeView) -> tuple[Need, ...]:
    try:
        needs = [each for need in rule(view) for each in _of_sizes(need, view)]
    except (MisfitError, IndexError, ValueError, ZeroDivisionError):
        needs = list(equal(0, 1, "its operands or attributes are malformed"))
    needs += _possible_results(view)
    return tuple(dict.fromkeys(n for n in needs if not isinstance(n, SizeAgreement) or n.left != n.right))


def _possible_results(view: NodeView) -> Iterator[Need]:
    had = {dim for shape in view for dim in shape}
    for place in range(len(view.node.outputs)):
        for dim in view.result(place):
            if dim not in had:
                yield from at_most(0, dim, "its result would have a negative size")


def _of_sizes(need: Need, view: NodeView) -> Needs:
    """Elements that follow from sizes are tested as sizes. Any others need a range that is not empty."""
    if isinstance(need, SizeAgreement):
        yield need
        return
    known = view.integers(need.place)
    if known is None:
        yield need
    if isinstance(need, Divisor):
        for each in known or ():
            yield from at_most(1, excess(each, 0) + excess(0, each), "it would divide by 0")
        return
    if known is None:
        for least, limit in need.ranges if need.exempt is None else ():
            yield from at_most(any_of(view[need.place]), limit - least, f"no {need.what} is in range")
    for number, each in enumerate((known or ())[: 1 if need.only_first else None]):
        least, limit = need.ranges[number % len(need.ranges)]
        if need.exempt is None or each.constant != need.exempt:
            rule = f"the {need.what} {each} must be at least {least}, and below {limit}"
            yield from equal(excess(least, each) + excess(each + 1, limit), 0, rule)
