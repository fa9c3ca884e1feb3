"""ONNX's ops on NumPy: the elementwise and layout ops, and those that take and give only integers.

Operands come by position and attributes by name. An op with several results returns a list.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farm_runtime.bundle.protos import DTYPES, as_dtype
from farm_runtime.earlier_formats import picking

Array = NDArray[Any]
Op = Callable[..., Any]
_BFLOAT16 = 16
"""The narrower floats come after it. A cast to one saturates, which NumPy's does not."""


def can_cast_to(dtype: int) -> bool:
    return dtype in DTYPES and dtype <= _BFLOAT16


def _cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "") -> Array:
    return x.astype(as_dtype(DTYPES[to]))


def _require_divisor(y: Array) -> None:
    if y.dtype.kind in "iu" and not y.all():
        raise ZeroDivisionError("it divides an integer by 0")


def _div(x: Array, y: Array) -> Any:
    _require_divisor(y)
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y


def _mod(x: Array, y: Array, *, fmod: int = 0) -> Any:
    _require_divisor(y)
    return np.fmod(x, y) if fmod else np.mod(x, y)


def _pow(x: Array, y: Array) -> Any:
    return (np.power(x, y.astype(x.dtype)) if (y >= 0).all() else np.float_power(x, y)).astype(x.dtype)


def _shift(x: Array, y: Array, *, direction: str) -> Any:
    return x << y if direction == "LEFT" else x >> y


def _clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)).astype(x.dtype)


def _constant(
    *,
    value: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
) -> Any:
    given = (value, value_int, value_ints, value_float, value_floats)
    held = next(each for each in given if each is not None)
    return np.array(held, np.int64) if isinstance(held, int | list) else held


def _filled(shape: Array, *, value: Array | None = None) -> Array:
    return np.full(shape.tolist(), np.float32(0) if value is None else value.reshape(()))


def _range(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Any:
    first, last, step = start.item(), limit.item(), delta.item()
    if start.dtype.kind in "iu":
        return np.arange(first, last, step, dtype=start.dtype)
    return start + np.arange(max(math.ceil((last - first) / step), 0)).astype(start.dtype) * delta


def _eye(x: Array, *, dtype: int = 0, k: int = 0) -> Array:
    return np.eye(x.shape[0], x.shape[1], k, as_dtype(DTYPES[dtype]) if dtype else x.dtype)


def _reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    return x.reshape(
        [size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape.tolist())]
    )


def _flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _axes(axes: Array | Sequence[int] | None) -> tuple[int, ...]:
    return () if axes is None else tuple(np.ravel(axes).tolist())


def _expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.tolist())))


def _split(x: Array, split: Array | None = None, *, axis: int = 0, num_outputs: int) -> list[Array]:
    if split is None:
        return np.split(x, np.arange(1, num_outputs) * -(-x.shape[axis] // num_outputs), axis)
    if split.sum() != x.shape[axis] or (split < 0).any():
        raise ValueError(f"parts of {split.tolist()} do not make {x.shape[axis]}")
    return np.split(x, np.cumsum(split)[:-1], axis)


def _pad(
    x: Array, pads: Array, fill: Array | None = None, axes: Array | None = None, *, mode: Any = "constant"
) -> Array:
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[slice(None) if axes is None else axes] = pads.reshape(2, -1).T
    kept = tuple(slice(-min(a, 0), size + min(b, 0)) for size, (a, b) in zip(x.shape, widths, strict=True))
    more: dict[str, Any] = {"constant_values": fill.item()} if mode == "constant" and fill is not None else {}
    padded: Array = np.pad(x[kept], np.maximum(widths, 0), mode, **more)
    return padded


def _depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        blocks = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c // b**2, h * b, w * b)


def _space_to_depth(x: Array, *, blocksize: int) -> Array:
    (n, c, h, w), b = x.shape, blocksize
    return (
        x.reshape(n, c, h // b, b, w // b, b).transpose(0, 3, 5, 1, 2, 4).reshape(n, c * b**2, h // b, w // b)
    )


def _trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    return (np.triu if upper else np.tril)(x, 0 if k is None else k.item())


def _running(ufunc: np.ufunc) -> Op:
    def op(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
        rows = np.moveaxis(x, axis.item(), 0)[:: -1 if reverse else 1]
        if exclusive:
            rows = np.concatenate([np.full_like(rows[:1], ufunc.identity), rows[:-1]])
        return np.moveaxis(ufunc.accumulate(rows, 0, x.dtype)[:: -1 if reverse else 1], 0, axis.item())

    return op


def _reduction(total: Op) -> Op:
    def op(x: Array, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        over = _axes(axes) or (() if noop_with_empty_axes else None)
        return np.asarray(total(x, axis=over, keepdims=bool(keepdims))).astype(x.dtype)

    return op


def _extreme(ufunc: np.ufunc, x: Array, **where: Any) -> Any:
    """Of no elements, the maximum is the least number of the type, and the minimum the greatest."""
    if x.dtype.kind in "iu":
        ends: Any = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    else:
        ends = (False, True) if x.dtype.kind == "b" else (-np.inf, np.inf)
    return ufunc.reduce(x, initial=ends[ufunc is np.minimum], **where)


def _place_of(find: Op) -> Op:
    def op(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        found = find(np.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - found if select_last_index else found

    return op


def _gemm(
    a: Array, b: Array, c: Any = 0, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Any:
    product = (a.T if transA else a) @ (b.T if transB else b)
    return (alpha * product + (0 if c is None else beta * c)).astype(a.dtype)


def _integer_product(a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Any:
    left = a.astype(np.int32) - (0 if a_zero is None else a_zero[:, None] if a_zero.ndim == 1 else a_zero)
    return left @ (b.astype(np.int32) - (0 if b_zero is None else b_zero))


def _folded(combine: Op) -> Op:
    return lambda *operands: reduce(combine, operands)


OPS: dict[str, Op] = {
    **{"Abs": np.abs, "Ceil": np.ceil, "Floor": np.floor, "Log": np.log, "Neg": np.negative},
    **{"Round": np.rint, "Sign": np.sign, "Not": np.logical_not, "BitwiseNot": np.invert},
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": _div, "Mod": _mod, "Pow": _pow},
    **{"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor, "BitShift": _shift},
    **{"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor},
    **{"Equal": np.equal, "Greater": np.greater, "GreaterOrEqual": np.greater_equal},
    **{"Less": np.less, "LessOrEqual": np.less_equal, "Where": np.where, "Clip": _clip, "Shrink": _shrink},
    **{"Max": _folded(np.maximum), "Min": _folded(np.minimum), "Sum": _folded(operator.add)},
    "Erf": lambda x: np.vectorize(math.erf, [float])(x).astype(x.dtype),
    "Relu": lambda x: np.maximum(x, x.dtype.type(0)),
    "PRelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "Cast": _cast,
    "CastLike": lambda x, like, saturate=1, round_mode="": x.astype(like.dtype),
    "BitCast": lambda x, to: x.view(as_dtype(DTYPES[to])),
    **{"Constant": _constant, "ConstantOfShape": _filled, "Range": _range, "EyeLike": _eye},
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda x: np.int64(x.size),
    **{"Identity": np.asarray, "Reshape": _reshape, "Flatten": _flatten, "Expand": _expand, "Tile": np.tile},
    "Squeeze": lambda x, axes=None: np.squeeze(x, _axes(axes) or None),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, _axes(axes)),
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    **{"Split": _split, "Pad": _pad, "Trilu": _trilu},
    **{"DepthToSpace": _depth_to_space, "SpaceToDepth": _space_to_depth},
    **{"CumSum": _running(np.add), "CumProd": _running(np.multiply)},
    **{"ArgMax": _place_of(np.argmax), "ArgMin": _place_of(np.argmin)},
    **{"ReduceSum": _reduction(np.sum), "ReduceProd": _reduction(np.prod), "ReduceMean": _reduction(np.mean)},
    "ReduceMax": _reduction(partial(_extreme, np.maximum)),
    "ReduceMin": _reduction(partial(_extreme, np.minimum)),
    "ReduceL1": _reduction(lambda x, **where: np.sum(np.abs(x), **where)),
    "ReduceL2": _reduction(lambda x, **where: np.sqrt(np.sum(x * x, **where))),
    "ReduceSumSquare": _reduction(lambda x, **where: np.sum(x * x, **where)),
    "ReduceLogSum": _reduction(lambda x, **where: np.log(np.sum(x, **where))),
    **{"MatMul": np.matmul, "Gemm": _gemm, "MatMulInteger": _integer_product},
    "Einsum": lambda *operands, equation: np.einsum(equation, *operands),
    **picking.OPS,
}
