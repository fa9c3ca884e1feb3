"""Checks a caller's inputs before compiled code, which trusts them, reads them."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from farm.bundle.program import Guards, IndexGuard, Port, Program
from farm.errors import InputError, did_you_mean
from passes.shapes import Expr

_parse = cache(Expr.parse)


def as_dtype(name: str) -> np.dtype[Any]:
    if not hasattr(np, name) and name != "object":
        import ml_dtypes  # noqa: F401  (It teaches NumPy the names of the narrow types.)
    return np.dtype(name)


def typed_feeds(program: Program, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Names and types are the same in every variant, so any one's program will do."""
    ports = {port.name: port for port in program.inputs}
    for name in feeds:
        if name not in ports:
            raise InputError(f'the model has no input "{name}"{did_you_mean(str(name), ports)}')
    required = [
        port for port in ports.values() if port.default is None and not port.type.startswith("optional")
    ]
    if missing := [port for port in required if port.name not in feeds]:
        raise InputError(f"missing input: expected {', '.join(map(describe_port, missing))}")
    return {
        name: _typed(ports[name], program.values[ports[name].value].dtype, given)
        for name, given in feeds.items()
    }


def describe_port(port: Port) -> str:
    dims = (
        ""
        if port.shape is None
        else f" [{', '.join('?' if dim is None else str(dim) for dim in port.shape)}]"
    )
    return f'"{port.name}" {port.type}{dims}'


def why_unfit(program: Program, feeds: Mapping[str, Any]) -> str | None:
    named: dict[str, tuple[int, str]] = {}
    for port in program.inputs:
        array = feeds.get(port.name)
        if port.shape is None or not isinstance(array, np.ndarray):
            continue
        pairs = list(zip(port.shape, array.shape, strict=False))
        if array.ndim != len(port.shape) or any(isinstance(dim, int) and dim != size for dim, size in pairs):
            return f"expected {describe_port(port)}, got shape {list(array.shape)}"
        for dim, size in pairs:
            if isinstance(dim, str) and named.setdefault(dim, (size, port.name))[0] != size:
                return f'{dim} is {named[dim][0]} in "{named[dim][1]}" but {size} in "{port.name}"'
    return None


def check_sizes(guards: Guards, values: Mapping[int, Any]) -> dict[str, int]:
    """Returns the size of each symbol."""
    sizes = {name: values[value].shape[axis] for name, (value, axis) in guards.symbols.items()}
    for guard in guards.sizes:
        try:
            left, right = (_parse(side).evaluate(sizes) for side in (guard.left, guard.right))
        except ZeroDivisionError:
            continue  # Only with an empty input, and those are not left to unchecked code.
        if left != right and not (guard.may_broadcast and 1 in (left, right)):
            raise InputError(
                f'the inputs\' sizes do not fit node "{guard.node}": expected {guard.left} to equal {guard.right},'
                f" but they are {left} and {right}"
            )
    return sizes


def check_indices(guard: IndexGuard, indices: np.ndarray[Any, Any], sizes: Mapping[str, int]) -> None:
    limits = np.array([_parse(limit).evaluate(sizes) for limit in guard.limits])
    wrong = (indices >= limits) | (indices < -limits)
    if wrong.any():
        limit = np.broadcast_to(limits, wrong.shape)[wrong][0]
        source = (
            "input " + " and ".join(f'"{name}"' for name in guard.inputs) if guard.inputs else "the model"
        )
        raise InputError(
            f'{source} gives node "{guard.node}" the index {np.broadcast_to(indices, wrong.shape)[wrong][0]},'
            f" which is out of range for its table of {limit}: expected {-limit} to {limit - 1}"
        )


def _typed(port: Port, dtype: str, given: Any) -> Any:
    if not dtype:
        return given
    expected = as_dtype(dtype)
    if isinstance(given, np.ndarray | np.generic):
        array = np.asarray(given)
        if expected.kind == "O" and array.dtype.kind in "US":
            return array.astype(str).astype(object)
        if array.dtype.kind == "V" and array.dtype.isbuiltin != 2 and array.itemsize == expected.itemsize:
            return array.view(expected)  # How an .npz file keeps the types that NumPy lacks.
        if array.dtype.newbyteorder("=") != expected:
            raise InputError(f"expected {describe_port(port)} as {expected}, got {array.dtype}")
        return array.astype(expected, copy=False)
    try:
        return np.asarray(given, expected)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"expected {describe_port(port)}: {error}") from None
