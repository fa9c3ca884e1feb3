"""The ways of the nodes that stand for kernels: a dispatch in each call, or one when the module loads."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from farm_runtime.bundle.parameters import parameter_key
from passes.shapes import Expr
from workers.iree_backend.kernels.routine import EXECUTABLE
from workers.iree_backend.link.conventions import DEVICE_LOCAL, TRANSFER_AND_STORAGE, succession_mark
from workers.iree_backend.mlir.builder import Code, Index, Value
from workers.iree_backend.ways.generating import CodeSite, CodeWay, NodeCode


@dataclass(frozen=True)
class KernelCall(CodeWay):
    kernel: str
    operands: int
    """The node's further inputs only tell sizes, each by one of its `size_axes`."""
    successions: Mapping[int, tuple[int, int]]
    """Results with a buffer of their own, each with the shard's input whose memory it may take, and its output."""

    def apply(self, site: CodeSite) -> NodeCode:
        code, names = Code("index", "k"), list(site.arguments)

        def dim(position: int, axis: int) -> Value:
            place = code.value(axis, "index").name
            return code.emit(
                f"tensor.dim {names[position]}, {place} : {site.type_of(site[position])}", "index"
            )

        def sized(value: ir.Value, size: Callable[[int], Value]) -> str:
            dynamic = [size(axis).name for axis, static in enumerate(site.dims(value)) if static is None]
            return site.type_of(value) + (f"{{{_listed(dynamic)}}}" if dynamic else "")

        for number, axis in enumerate(site.attribute("size_axes", ())):
            code.sizes[f"d{number}"] = dim(self.operands + number, axis)
        sizes = [size.name for size in code.sizes.values()]
        arguments, result_types = [*names[: self.operands], *sizes], []
        operand_types = [sized(site[at], partial(dim, at)) for at in range(self.operands)] + ["index"] * len(
            sizes
        )
        for number, (output, shape) in enumerate(
            zip(site.node.outputs, site.attribute("shapes"), strict=True)
        ):
            dims = [code.most(code.size(Expr.parse(dim)), 0) for dim in shape.split(";") if dim]
            kind = sized(output, lambda axis: code.value(dims[axis], "index"))  # noqa: B023
            if number in self.successions:
                length = math.prod(dims, start=site.dtype(output).bitwidth // 8)
                arguments.append(_own_buffer(code, length, kind, succession_mark(*self.successions[number])))
                operand_types.append(kind)
                kind = f"{arguments[-1]} as {kind}"
            result_types.append(kind)
        result = code.name()
        code.line(
            f"{result}:{len(result_types)} = flow.dispatch @{EXECUTABLE}::@{self.kernel}"
            f"{f'[{_listed(sizes)}]' if sizes else ''}({_listed(arguments)})"
            f" : ({_listed(operand_types)}) -> ({_listed(result_types)})"
        )
        results = [f"{result}#{number}" for number in range(len(result_types))]
        return NodeCode(site.function(site.arguments, code.text, results))


@dataclass(frozen=True)
class PackedAtLoad(CodeWay):
    """For a kernel that reads nothing but weights."""

    kernel: str
    number: int
    weights: tuple[int, ...]

    def apply(self, site: CodeSite) -> NodeCode:
        code, name = Code("index", f"p{self.number}_"), f"@packed{self.number}"
        types, result = list(site.arguments.values()), site.type_of(site.result)
        operands = [
            code.emit(f"util.global.load @{parameter_key(number)} : {own}", own).name
            for number, own in zip(self.weights, types, strict=True)
        ]
        call = f"flow.dispatch @{EXECUTABLE}::@{self.kernel}({_listed(operands)}) : ({_listed(types)}) -> {result}"
        # The barrier keeps each packed weight in a buffer of its own, which variants can then share.
        apart = code.emit(f"util.optimization_barrier {code.emit(call, result).name} : {result}", result)
        code.line(f"util.global.store {apart.name}, {name} : {result}")
        return NodeCode(
            site.function({}, f"%packed = util.global.load {name} : {result}", ["%packed"]),
            declaration=f"util.global private {name} : {result}",
            loading=code.text,
        )


def _own_buffer(code: Code, length: Index, sized: str, mark: str) -> str:
    """IREE would lay the result in one allocation with others. Relocation finds this one by its location."""
    device = code.emit(f"hal.devices.get {code.value(0, 'index').name} : !hal.device", "").name
    allocator = code.emit(f"hal.device.allocator<{device} : !hal.device> : !hal.allocator", "").name
    anywhere = code.value(-1, "i64")
    types, usage = (code.value(bits, "i32") for bits in (DEVICE_LOCAL, TRANSFER_AND_STORAGE))
    buffer = code.emit(
        f"hal.allocator.allocate<{allocator} : !hal.allocator> affinity({anywhere.name}) type({types.name})"
        f' usage({usage.name}) : !hal.buffer{{{code.value(length, "index").name}}} loc("{mark}")',
        "",
    )
    return code.emit(f"hal.tensor.import consume {buffer.name} : !hal.buffer -> {sized}", "").name


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items)
