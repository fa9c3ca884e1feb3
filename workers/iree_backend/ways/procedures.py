"""The way of an op that IREE lacks, or whose operands it trusts: the farm writes all of it, as loops for any target."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import DataType

from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.mlir.elements import FLOAT, INT32, INT64
from workers.iree_backend.mlir.procedure import LoopWriter
from workers.iree_backend.mlir.sizes import Index
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ways.generated import CodeSite, CodeWay, NodeCode
from workers.iree_backend.ways.narrow import held_as


class NodeWriter(LoopWriter):
    """Writes the code of one node. `w[0]` is its first operand, as an array."""

    def __init__(self, site: CodeSite) -> None:
        node, operands = site.node, site.tensors()
        # Its kernels are named after the node, as `kernel_origins` expects.
        name = re.sub(r"\W", "_", f"{node.op_type.lower()}_{node.name or ''}")
        super().__init__(site.block, site.driver, name, f"{node.name} {node.op_type}")
        self.site = site
        self._operands = {place: self.array(tensor) for place, tensor in enumerate(operands) if tensor}

    def __getitem__(self, place: int) -> Array:
        return self._operands[place]

    def optional(self, place: int) -> Array | None:
        """None also for an operand that is empty, as some exporters write one that is left out."""
        array = self._operands.get(place)
        return None if array is None or list(array.dims) == [0] else array

    def integers(self, place: int) -> list[Value]:
        """A small operand's elements. The host waits for them, unless they are constants."""
        if (known := self.site.known(self.site[place])) is not None:
            return [self.number(int(number)) for number in known.ravel()]
        array = self[place]
        if None in array.dims:
            raise NotImplementedError(f"input {place} of {self.site.node.op_type} has no fixed length")
        if array.dtype in (INT64, INT32):
            return self.fetched(array)
        count = int(np.prod([dim or 0 for dim in array.dims]))
        return self.computed(count, lambda: [whole(array[at]) for at in range(count)])

    def require_equal(self, left: Sequence[Value], right: Sequence[Index], what: str) -> None:
        if len(left) != len(right):
            raise NotImplementedError(f"{what} of {self.site.node.op_type} has the wrong rank")
        for one, other in zip(left, right, strict=True):
            self.require(one.equals(other), f"{what} has the wrong shape")

    def result(self, shape: Sequence[Index], place: int = 0) -> Array:
        output = self.site.node.outputs[place]
        made = self.new(held_as(self.site.dtype(output)), self.site.dims(output), shape)
        declared = [size if dim is None else dim for size, dim in zip(made.shape, made.dims, strict=True)]
        self.require_equal(made.shape, declared, "its result")
        return made

    def reshaped(self, array: Array, shape: Sequence[Index]) -> Array:
        """As the node's result, with no copy."""
        result = self.result(shape)
        self.require(result.count.equals(array.count), "the number of elements would change")
        types = f"{array.sized_type()} -> {result.sized_type()}"
        result.name = self.block.add(f"flow.tensor.reshape {array.name} : {types}")
        return result


@dataclass(frozen=True)
class Procedure(CodeWay):
    rule: Callable[[NodeWriter], Array | Sequence[Array]]

    def apply(self, site: CodeSite) -> NodeCode:
        writer = NodeWriter(site)
        made = self.rule(writer)
        function = site.returning(*([made] if isinstance(made, Array) else made))
        return NodeCode(function, tuple(writer.exports), tuple(writer.functions))


def whole(x: Value) -> Value:
    """Toward 0, as an int64. Any float has a result, which leaves room to compute an index with it."""
    return (x.is_nan().choose(0, widened(x).clamped(-(2.0**40), 2.0**40)) if x.is_float else x).to(INT64)


def widened(x: Value) -> Value:
    return x.to(working_type(x.dtype))


def working_type(dtype: DataType) -> DataType:
    return FLOAT if dtype.is_floating_point() and dtype.bitwidth < 32 else dtype
