"""Runs the small graph that works out a guard's indices, on NumPy."""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm_runtime.bundle.protos import Message, tensor_array
from farm_runtime.earlier_formats.ops import OPS, can_cast_to
from farm_runtime.errors import InputError

_ATTRIBUTES: dict[int, Callable[[Message], Any]] = {
    1: lambda attribute: np.frombuffer(attribute.data(2) or bytes(4), np.float32)[0],
    2: lambda attribute: attribute.integer(3),
    3: lambda attribute: attribute.text(4),
    4: lambda attribute: tensor_array(attribute.message(5)),
    6: lambda attribute: np.frombuffer(attribute.data(7), np.float32),
    7: lambda attribute: attribute.integers(8),
}
"""Readers, by an attribute's type."""


class UnknownOpError(Exception):
    """The graph needs onnxruntime. The message names the op."""


class Graph:
    def __init__(self, serialised_model: bytes) -> None:
        graph = Message(serialised_model).message(7)
        self._inputs, self._outputs = ([end.text(1) for end in graph.messages(side)] for side in (11, 12))
        self._constants = {tensor.text(8): tensor_array(tensor) for tensor in graph.messages(5)}
        self._nodes = [(node.text(4), _op(node), node.texts(1), node.texts(2)) for node in graph.messages(1)]

    def run(self, inputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Raises InputError for what onnxruntime would refuse, such as an index that is out of range."""
        values: dict[str, Any] = {**self._constants, **dict(zip(self._inputs, inputs, strict=True))}
        with np.errstate(all="ignore"):
            for kind, op, reads, writes in self._nodes:
                try:
                    made = op(*[values[name] if name else None for name in reads])
                except (IndexError, ValueError, ArithmeticError, MemoryError) as error:
                    cause = "an index is out of range: " if isinstance(error, IndexError) else ""
                    raise InputError(f"a {kind} node cannot take these inputs: {cause}{error}") from None
                for name, result in zip(writes, made if type(made) is list else [made], strict=False):
                    values[name] = np.asarray(result)
        return [values[name] for name in self._outputs]


def _op(node: Message) -> Callable[..., Any]:
    kind, stored = node.text(4), node.messages(5)
    op = None if node.text(7) else OPS.get(kind)
    if op is None or any(attribute.integer(20) not in _ATTRIBUTES for attribute in stored):
        raise UnknownOpError(kind)
    attributes = {attribute.text(1): _ATTRIBUTES[attribute.integer(20)](attribute) for attribute in stored}
    if kind == "Split":
        attributes["num_outputs"] = len(node.texts(2))
    if not attributes:
        return op
    # An attribute that a later opset added may change the result, so it is never passed over.
    if attributes.keys() - signature(op).parameters.keys() or not can_cast_to(attributes.get("to", 1)):
        raise UnknownOpError(kind)
    return partial(op, **attributes)
