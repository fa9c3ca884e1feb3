"""Turns the opaque nodes of an imported shard into dispatches of their kernels."""

import math
import re
from collections.abc import Sequence

from farm_runtime.bundle.parameters import parameter_key
from farm_runtime.records import Record
from passes.ops import opaque
from passes.shapes import Expr
from workers.iree_backend.kernels.routine import EXECUTABLE
from workers.iree_backend.link.conventions import DEVICE_LOCAL, TRANSFER_AND_STORAGE, succession_mark
from workers.iree_backend.mlir.builder import BYTES, Code, Index

_OPAQUE = re.compile(
    rf'(?P<result>%\w+)(?::\d+)? = torch\.operator "onnx\.{opaque.OP}"\((?P<operands>[^)]*)\)'
    r" \{torch\.onnx\.dispatch = (?P<number>\d+).*\} : \((?P<takes>[^)]*)\) -> (?P<gives>.*)"
)
_TORCH_TYPE = re.compile(r"!torch\.vtensor<\[[^\]]*\],\w+>")


class Dispatch(Record):
    kernel: str
    operands: int
    """The node's further inputs only tell sizes, each by one of `size_axes`."""
    size_axes: tuple[int, ...]
    shapes: tuple[str, ...]
    weights: tuple[int, ...] | None
    """The parameters that it reads, if it reads nothing else. It then runs when the module loads."""
    successions: dict[int, tuple[int, int]] = {}
    """Results with a buffer of their own, each with the shard's input whose memory it may take, and its output."""


class Dispatches(Record):
    executable: str = ""
    dispatches: tuple[Dispatch, ...] = ()

    def spliced_into(self, module: str) -> str:
        """`module` is the importer's text, in which each operation is one line."""
        if not self.dispatches:
            return module
        globals_, loading = [self.executable], Code("index")
        results: dict[str, list[str]] = {}

        def replaced(found: re.Match[str]) -> str:
            number = int(found["number"])
            dispatch, code = self.dispatches[number], Code("index", f"k{number}_")
            takes, gives = (_TORCH_TYPE.findall(found[part]) for part in ("takes", "gives"))
            if dispatch.weights is None:
                tensors = _dispatched(code, dispatch, re.findall(r"%[\w#]+", found["operands"]), takes, gives)
            else:
                globals_.append(f"util.global private @packed{number} : {_builtin(gives[0])}")
                _pack(loading, f"packed{number}", dispatch, takes, gives[0])
                tensors = [code.emit(f"util.global.load @packed{number} : {_builtin(gives[0])}", "").name]
            results[found["result"]] = [
                code.emit(f"torch_c.from_builtin_tensor {tensor} : {_builtin(own)} -> {own}", "").name
                for tensor, own in zip(tensors, gives, strict=True)
            ]
            return code.text

        def renamed(found: re.Match[str]) -> str:
            return results[found[1]][int(found[2] or 0)] if found[1] in results else found[0]

        module = re.sub(r"(%\w+)(?:#(\d+))?", renamed, _OPAQUE.sub(replaced, module))
        globals_.append(f"util.initializer {{\n{loading.text}\nutil.return\n}}")
        return module.replace("func.func @main", "\n".join([*globals_, "func.func @main"]), 1)


def _dispatched(
    code: Code, dispatch: Dispatch, operands: Sequence[str], takes: Sequence[str], gives: Sequence[str]
) -> list[str]:
    tensors = [
        code.emit(f"torch_c.to_builtin_tensor {operand} : {own} -> {_builtin(own)}", _builtin(own))
        for operand, own in zip(operands, takes, strict=True)
    ]

    def dim(position: int, axis: int) -> str:
        tensor = tensors[position]
        return f"tensor.dim {tensor.name}, {code.value(axis, 'index').name} : {tensor.type}"

    for number, axis in enumerate(dispatch.size_axes):
        code.sizes[f"d{number}"] = code.emit(dim(dispatch.operands + number, axis), "index")
    sizes = [size.name for size in code.sizes.values()]
    operand_types = [
        _sized(own, [code.emit(dim(position, axis), "index").name for axis in _dynamic_axes(own)])
        for position, own in enumerate(takes[: dispatch.operands])
    ]
    arguments, result_types = [*(tensor.name for tensor in tensors[: dispatch.operands]), *sizes], []
    operand_types += ["index"] * len(sizes)
    for number, (own, shape) in enumerate(zip(gives, dispatch.shapes, strict=True)):
        dims = [code.most(code.size(Expr.parse(dim)), 0) for dim in shape.split(";") if dim]
        sized = _sized(own, [code.value(dims[axis], "index").name for axis in _dynamic_axes(own)])
        if number in dispatch.successions:
            length = math.prod(dims, start=BYTES[_dims_and_element(own)[1]])
            arguments.append(_own_buffer(code, length, sized, succession_mark(*dispatch.successions[number])))
            operand_types.append(sized)
            sized = f"{arguments[-1]} as {sized}"
        result_types.append(sized)
    result = code.name()
    code.line(
        f"{result}:{len(gives)} = flow.dispatch @{EXECUTABLE}::@{dispatch.kernel}"
        f"{f'[{_listed(sizes)}]' if sizes else ''}({_listed(arguments)})"
        f" : ({_listed(operand_types)}) -> ({_listed(result_types)})"
    )
    return [f"{result}#{number}" for number in range(len(gives))]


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


def _pack(code: Code, name: str, dispatch: Dispatch, takes: Sequence[str], gives: str) -> None:
    """The barrier keeps each packed weight in a buffer of its own, which variants can then share."""
    types, result = list(map(_builtin, takes)), _builtin(gives)
    weights = zip(dispatch.weights or (), types, strict=True)
    operands = [
        code.emit(f"util.global.load @{parameter_key(number)} : {own}", own).name for number, own in weights
    ]
    call = f"flow.dispatch @{EXECUTABLE}::@{dispatch.kernel}({_listed(operands)}) : ({_listed(types)}) -> {result}"
    apart = code.emit(f"util.optimization_barrier {code.emit(call, result).name} : {result}", result)
    code.line(f"util.global.store {apart.name}, @{name} : {result}")


def _dims_and_element(torch_type: str) -> tuple[list[str], str]:
    dims, _, element = torch_type.removeprefix("!torch.vtensor<[").removesuffix(">").rpartition("],")
    return list(filter(None, dims.split(","))), element.removeprefix("s").removeprefix("u")


def _builtin(torch_type: str) -> str:
    dims, element = _dims_and_element(torch_type)
    return f"tensor<{'x'.join([*dims, element])}>"


def _dynamic_axes(torch_type: str) -> list[int]:
    return [axis for axis, dim in enumerate(_dims_and_element(torch_type)[0]) if dim == "?"]


def _sized(torch_type: str, dims: Sequence[str]) -> str:
    return _builtin(torch_type) + (f"{{{_listed(dims)}}}" if dims else "")


def _listed(items: Sequence[str]) -> str:
    return ", ".join(items)
