"""Finding nodes that compute the very same tensors, so that their data-dependent sizes share symbols.

An exporter turns each `x[mask]` into a NonZero of its own, though the mask is the same.
"""

from collections.abc import Hashable, Mapping

import onnx_ir as ir

from passes.ops import Trait, record_of
from passes.symbolic.info import Info


class Twins:
    """Value numbering, done only for the ancestors of the nodes that are asked about."""

    def __init__(self, infos: Mapping[ir.Value, Info]) -> None:
        self._infos = infos
        self._numbers: dict[ir.Value, Hashable] = {}
        self._first: dict[Hashable, ir.Node] = {}

    def earlier(self, node: ir.Node) -> ir.Node | None:
        """An equal node that is already inferred. All that `node` depends on must be inferred too."""
        stack = [value for value in node.inputs if value is not None]
        while stack:
            value = stack.pop()
            if value in self._numbers:
                continue
            info, producer = self._infos[value], value.producer()
            if info.integers() is not None:
                self._numbers[value] = (info.dtype, info.shape, info.elements)
            elif producer is None or not _is_deterministic(producer):
                self._numbers[value] = value if info.array() is None else info
            elif waiting := [v for v in producer.inputs if v is not None and v not in self._numbers]:
                stack += [value, *waiting]
            else:
                self._numbers[value] = self._number(value, producer)
        first = self._representative(node) if _is_deterministic(node) else node
        return None if first is node else first

    def _number(self, value: ir.Value, producer: ir.Node) -> Hashable:
        info = self._infos[value]
        if record_of(producer).has(Trait.KEEPS_ORDER) and (data := producer.inputs[0]) is not None:
            before = self._infos[data]
            if info.shape is not None and (before.dtype, before.shape) == (info.dtype, info.shape):
                return self._numbers[data]
        return self._representative(producer).outputs[value.index() or 0]

    def _representative(self, node: ir.Node) -> ir.Node:
        settings = tuple((name, fingerprint(attribute)) for name, attribute in node.attributes.items())
        operands = tuple(None if value is None else self._numbers[value] for value in node.inputs)
        return self._first.setdefault((node.op_type, len(node.outputs), settings, operands), node)


def _is_deterministic(node: ir.Node) -> bool:
    record = record_of(node)
    return not node.domain and record.shape is not None and not record.has(Trait.RANDOM | Trait.CONTROL)


def fingerprint(attribute: ir.Attr) -> Hashable:
    """Equal only for equal attributes. A graph or a large tensor equals nothing."""
    value = attribute.value
    if isinstance(value, int | float | str):
        return value
    if attribute.type == ir.AttributeType.TENSOR and value.size == 1 and value.dtype != ir.DataType.STRING:
        return (value.dtype, value.tobytes())
    if attribute.type in (ir.AttributeType.INTS, ir.AttributeType.FLOATS, ir.AttributeType.STRINGS):
        return tuple(value)
    return object()
