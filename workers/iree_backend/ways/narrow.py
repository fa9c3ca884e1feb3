"""Casts to and from float8 and the integers below a byte. Compiled code holds each such element in one byte."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from workers.iree_backend.mlir.elements import FLOAT, INT32, UINT8
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ways.site import Site

_SIGN, _NAN = 0x80, 0x7F


@dataclass(frozen=True)
class _Float8:
    digits: int
    """Bits after the point."""
    bias: int
    largest: int
    """The code of the largest finite number. With room above it, the next code is infinity."""

    @property
    def has_one_zero(self) -> bool:
        """Then the code of -0 is its only NaN."""
        return self.largest == _NAN

    @property
    def least_step(self) -> float:
        return 2.0 ** (1 - self.bias - self.digits)


_FLOATS = {
    ir.DataType.FLOAT8E4M3FN: _Float8(3, 7, 0x7E),
    ir.DataType.FLOAT8E4M3FNUZ: _Float8(3, 8, 0x7F),
    ir.DataType.FLOAT8E5M2: _Float8(2, 15, 0x7B),
    ir.DataType.FLOAT8E5M2FNUZ: _Float8(2, 16, 0x7F),
}
_INTEGERS = (ir.DataType.INT4, ir.DataType.UINT4, ir.DataType.INT2, ir.DataType.UINT2)
NARROW = frozenset({*_FLOATS, *_INTEGERS, ir.DataType.FLOAT8E8M0})


def held_as(dtype: ir.DataType) -> ir.DataType:
    return UINT8 if dtype in NARROW else dtype


def decoded(byte: Value, dtype: ir.DataType) -> Value:
    """As a float32 or an int32."""
    code = byte.to(INT32)
    if dtype in _INTEGERS:
        spare = 32 - dtype.bitwidth
        return (code << spare) >> spare if dtype.is_signed() else code & int(dtype.max)
    if dtype == ir.DataType.FLOAT8E8M0:
        power = code.equals(0).choose(1 << 22, code << 23).bits_as(FLOAT)
        return code.equals(0xFF).choose(math.nan, power)
    form, size = _FLOATS[dtype], code & _NAN
    normal = ((size + ((127 - form.bias) << form.digits)) << (23 - form.digits)).bits_as(FLOAT)
    value = (size < 1 << form.digits).choose(size.to(FLOAT) * form.least_step, normal)
    value = size.equals(form.largest + 1).choose(math.inf, value)
    is_nan = code.equals(_SIGN) if form.has_one_zero else size >= min(form.largest + 2, _NAN)
    return is_nan.choose(math.nan, (code < _SIGN).choose(value, -value))


def encoded(site: Site, x: Value, dtype: ir.DataType) -> Value:
    if dtype in _INTEGERS:
        # onnxruntime rounds here, with ties away from 0, and then keeps the low bits.
        number = x.apply("math.round") if x.is_float else x
        return number.to(INT32) & (1 << dtype.bitwidth) - 1
    x, saturates = x.to(FLOAT), site.attribute("saturate", 1)
    if dtype == ir.DataType.FLOAT8E8M0:
        return _as_power(x, site.attribute("round_mode", "up"), saturates=saturates)
    form, bits = _FLOATS[dtype], abs(x).bits_as(INT32)
    dropped = 23 - form.digits
    to_even = (bits + ((bits >> dropped) & 1) + (2 ** (dropped - 1) - 1)) >> dropped
    is_small = abs(x) < 2.0 ** (1 - form.bias)
    steps = (is_small.choose(abs(x), 0) * (1 / form.least_step)).apply("math.roundeven").to(INT32)
    size = is_small.choose(steps, to_even - ((127 - form.bias) << form.digits))
    size = size.minimum(form.largest + (not saturates))
    sign = (x.bits_as(INT32) >> 24) & _SIGN
    if form.has_one_zero:
        return x.is_nan().choose(_SIGN, size.equals(0).choose(0, size | sign))
    return x.is_nan().choose(_NAN, size) | sign


def _as_power(x: Value, rounding: str, *, saturates: bool) -> Value:
    """The code is the exponent of a power of two, from 2^-127 on. 255 is NaN."""
    bits = abs(x).bits_as(INT32)
    least = 1 << 22
    raised = (bits + {"up": 2**23 - 1, "nearest": least, "down": 0}[rounding]) >> 23
    is_low = bits < {"up": least + 1, "nearest": least * 3 // 2, "down": 0}[rounding]
    code = is_low.choose(0, raised).minimum(0xFE if saturates else 0xFF)
    if not saturates:
        code = (bits < least).choose(0xFF, code)
    return (x.is_nan() | (x < 0)).choose(0xFF, code)
