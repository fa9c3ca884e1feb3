"""How far two right implementations of an op may differ, and where ONNX leaves its answer open.

Beside each tensor the fuzzer computes shadows: the same graph with every inexact op's operands and results
moved by a few roundings. How far the shadows stray is the tolerance, element by element. So an exact op has
none, and an ill-conditioned result has a wide one, whatever made it so.
"""

import math

import numpy as np

_ROUNDINGS = {np.dtype(np.float16): 2, np.dtype(np.float32): 16, np.dtype(np.float64): 16}
_MARGIN = 4

_ROUNDING = {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Sqrt",
    "Reciprocal",
    "Exp",
    "Pow",
    "Sum",
    "Mean",
    "LeakyRelu",
    "PRelu",
}
_ROUNDING |= {"Softsign", "Tan", "Cosh", "DequantizeLinear", "ReduceProd"}
# Libraries approximate these to within roundings of 1, not of the result.
_APPROXIMATED = {
    "Tanh",
    "Sigmoid",
    "Erf",
    "Sin",
    "Cos",
    "Log",
    "Softplus",
    "Elu",
    "Selu",
    "Celu",
    "Gelu",
    "Mish",
}
_APPROXIMATED |= {
    "HardSigmoid",
    "HardSwish",
    "Atan",
    "Asin",
    "Acos",
    "Sinh",
    "Asinh",
    "Softmax",
    "LogSoftmax",
}
# These add many terms, in an order of their own.
_SUMMING = {"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "AveragePool", "GlobalAveragePool", "CumSum"}
_SUMMING |= {
    "ReduceSum",
    "ReduceMean",
    "ReduceL1",
    "ReduceL2",
    "ReduceSumSquare",
    "ReduceLogSumExp",
    "Resize",
}
_SUMMING |= {"LayerNormalization", "InstanceNormalization", "BatchNormalization", "Upsample", "Det", "DFT"}
_REQUANTISING = {"QLinearConv", "QLinearMatMul"}
_STEPPING = {"Floor", "Ceil", "Round", "Sign", "Mod", "Hardmax", "Unique", "ThresholdedRelu"}
_ORDERING = {
    "Max",
    "Min",
    "Clip",
    "Relu",
    "ReduceMax",
    "ReduceMin",
    "ArgMax",
    "ArgMin",
    "TopK",
    "Unique",
    "Sign",
}
_ORDERING |= {
    "MaxPool",
    "GlobalMaxPool",
    "Hardmax",
    "ThresholdedRelu",
    "HardSigmoid",
    "DynamicQuantizeLinear",
}


def is_inexact(op):
    return op in _ROUNDING or op in _APPROXIMATED or op in _SUMMING


def shaken_operand(op, array, rng):
    """Sums cancel, and a product may be fused into one, so their operands are uncertain too."""
    if array.dtype.kind != "f" or not (
        op in _SUMMING or op in ("Add", "Sub", "Sum", "Mean", "Softmax", "LogSoftmax")
    ):
        return array
    return _moved(array, np.abs(array), rng)


def shaken_result(op, array, operands, rng):
    if op in _REQUANTISING:
        limits = np.iinfo(array.dtype)
        return np.clip(array + rng.choice([-1, 1], array.shape), limits.min, limits.max).astype(array.dtype)
    if array.dtype.kind != "f":
        return array
    # onnxruntime computes float16 in float32, and may skip the rounding between two nodes.
    if is_inexact(op) or (op == "Cast" and array.dtype == np.float16):
        scale = np.abs(array.astype(np.float64)) + (op in _APPROXIMATED)
        if op in _SUMMING:
            terms = max(each.size for each in operands) / max(array.size, 1)
            scale = (scale + scale[np.isfinite(scale)].max(initial=0)) * max(1, terms**0.5 / 16)
        if op == "InstanceNormalization" and math.prod(array.shape[2:]) == 1:
            # The result is the bias. onnxruntime scales the value and its mean apart, and rounds both.
            gain = np.abs(operands[1]).reshape(-1, *[1] * (array.ndim - 2)) / 1e-5**0.5
            scale = scale + np.abs(operands[0]) * gain / _ROUNDINGS[array.dtype]
        array = _moved(array, scale, rng)
    return np.where((array == 0) & (rng.random() < 0.5), -array, array)  # Which zero comes out is open too.


def _moved(array, scale, rng):
    step = _ROUNDINGS[array.dtype] * float(np.finfo(array.dtype).eps)
    amounts = rng.uniform(0.5, 1, array.shape) * np.where(rng.random(array.shape) < rng.random(), -step, step)
    return np.where(np.isfinite(array), array + scale * amounts, array).astype(array.dtype)


def is_settled(op, result, shadows):
    """Whether rounding decides nothing but the last digits."""
    if any(each.shape != result.shape for each in shadows):
        return False
    if result.dtype.kind != "f" or op in _STEPPING:
        is_float = result.dtype.kind == "f"
        return op in _REQUANTISING or all(
            np.array_equal(each, result, equal_nan=is_float) for each in shadows
        )
    is_subnormal = (result != 0) & (np.abs(result) < np.finfo(result.dtype).tiny)
    return not is_subnormal.any() and all(
        np.array_equal(_kind(each), _kind(result), equal_nan=True) for each in shadows
    )


def _kind(array):
    return np.where(np.isfinite(array), 0, array)


def differs(actual, expected, shadows):
    """For each element, whether it is farther from the expected one than rounding explains."""
    same = (actual == expected) | ((actual != actual) & (expected != expected))
    wide = expected.astype(np.float64)
    strayed = np.max([np.abs(each.astype(np.float64) - wide) for each in shadows], axis=0)
    tolerance = strayed * (_MARGIN if expected.dtype.kind == "f" else 1)
    is_near = (strayed > 0) & (np.abs(actual.astype(np.float64) - wide) <= tolerance)
    return ~(same | is_near | (np.isfinite(wide) & ~np.isfinite(strayed)))


def is_defined(op, operands, result_type):
    """False where ONNX leaves the answer open, or where it turns on the range of an intermediate result."""
    data = operands[0] if operands else np.zeros(0)
    floats = [each for each in operands if each.dtype.kind == "f"]
    if op in ("Div", "Mod") and data.dtype.kind != "f":
        return bool(np.all(operands[1] != 0) and not (np.any(operands[1] == -1) and _has_least(data)))
    if op == "BitShift":
        return bool(np.all(operands[1] < 8 * data.itemsize))
    if op == "Cast" and floats and np.dtype(result_type).kind in "iu":
        limits = np.iinfo(result_type)
        wide = data.astype(np.float64)
        return bool(np.all((wide >= limits.min) & (wide < limits.max)))
    if op in ("QuantizeLinear", "DynamicQuantizeLinear"):
        return _is_below(data, 1e9)
    if op in _SUMMING or op in ("ReduceProd", "Softmax", "LogSoftmax", "Mean", "Sum"):
        if not floats:  # Whether a sum of integers wraps is open.
            return _is_below(data, 9 if op == "ReduceProd" else 2**15) and (
                op != "ReduceProd" or data.size < 9
            )
        most = 3 if op == "ReduceProd" else 120 if data.dtype == np.float16 else 1e12
        return all(_is_below(each, most) for each in floats) and (data.size > 0 or op == "ReduceSum")
    if op in _ORDERING:
        is_reduced = op.startswith(("Reduce", "Arg"))
        return not any(np.isnan(each).any() for each in floats) and (data.size > 0 or not is_reduced)
    return True


def _is_below(array, most):
    return bool(np.all(np.abs(array.astype(np.float64)) <= most))


def _has_least(array):
    return np.any(array == np.iinfo(array.dtype).min)
