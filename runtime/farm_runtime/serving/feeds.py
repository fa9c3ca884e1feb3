"""Checks a caller's inputs before compiled code, which trusts them, reads them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from farm_runtime.bundle.program import Port, Program
from farm_runtime.bundle.protos import as_dtype as as_dtype
from farm_runtime.engines.device import DeviceTensor
from farm_runtime.errors import InputError, did_you_mean

_TENSORS = (np.ndarray, DeviceTensor)


def typed_feeds(program: Program, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Names and types are the same in every variant, so any one's program will do."""
    if not isinstance(feeds, Mapping):
        raise InputError(f"expected the inputs as a dict of arrays by name, got a {type(feeds).__name__}")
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
    previous = None
    for port in program.inputs:
        array = feeds.get(port.name)
        if port.shape is None or not isinstance(array, _TENSORS):
            continue
        if previous == (previous := (port.shape, array.shape, port.is_conditional)):
            continue  # A decoder has dozens of caches, and other sizes in each call.
        pairs = list(zip(port.shape, array.shape, strict=False))
        if len(array.shape) != len(port.shape) or any(
            isinstance(dim, int) and dim != size for dim, size in pairs
        ):
            return f"expected {describe_port(port)}, got shape {list(array.shape)}"
        for dim, size in () if port.is_conditional else pairs:
            if isinstance(dim, str) and named.setdefault(dim, (size, port.name))[0] != size:
                return f'{dim} is {named[dim][0]} in "{named[dim][1]}" but {size} in "{port.name}"'
    return why_not_pinned(program, feeds)


def why_not_pinned(program: Program, feeds: Mapping[str, Any]) -> str | None:
    for port in program.inputs:
        if port.pinned is None or (port.name not in feeds and port.is_default_pinned):
            continue
        given = sole_element(feeds.get(port.name))
        if given is None or given.tobytes() != given.dtype.type(port.pinned).tobytes():  # -0.0 is not 0.0.
            got = "its default" if port.name not in feeds else str(given).lower()
            return f'"{port.name}" is pinned to {str(port.pinned).lower()}, got {got}'
    return None


def sole_element(given: Any) -> Any:
    """None unless it is a tensor of one element."""
    if not isinstance(given, _TENSORS) or any(size != 1 for size in given.shape):
        return None
    return (given.copy() if isinstance(given, DeviceTensor) else given).flat[0]


def _typed(port: Port, dtype: str, given: Any) -> Any:
    if not dtype:
        return given
    if given is None:
        raise InputError(f"expected {describe_port(port)}, got None")
    expected = as_dtype(dtype)
    if isinstance(given, DeviceTensor):
        if given.dtype != expected:
            raise InputError(f"expected {describe_port(port)} as {expected}, got {given.dtype}")
        return given
    if isinstance(given, np.ndarray | np.generic):
        array = np.asarray(given)
        if expected.kind == "O" and array.dtype.kind in "US":
            return array.astype(str).astype(object)
        is_raw = array.dtype.kind == "V" and array.dtype.isbuiltin != 2
        if is_raw and expected.isbuiltin == 2 and array.itemsize == expected.itemsize:
            return array.view(expected)  # How an .npz file keeps the types that NumPy lacks.
        if array.dtype.newbyteorder("=") != expected:
            raise InputError(f"expected {describe_port(port)} as {expected}, got {array.dtype}")
        return array.astype(expected, copy=False)
    try:
        # Without this, NumPy would round 1.5 to a token id.
        if expected.kind in "iub" and (found := np.asarray(given)).size and found.dtype.kind not in "iub":
            raise TypeError(f"got {found.dtype}")
        return np.asarray(given, expected)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"expected {describe_port(port)}: {error}") from None
