"""Products, reductions, recurrences and attention."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from passes.graph.ops import REDUCTIONS
from passes.shapes.broadcasting import agree, broadcast
from passes.shapes.call import Call, MisfitError, Rule, UndecidedError, describe
from passes.shapes.rules.arithmetic import fit, survives_doubles
from passes.symbolic.expr import ONE, Expr, product, total
from passes.symbolic.info import DT, Result


def matmul_shape(left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
    if not left or not right:
        raise MisfitError("it cannot multiply scalars")
    agree([left[-1], right[-2] if len(right) > 1 else right[0]])
    return [*broadcast([left[:-2], right[:-2]]), *left[-2:-1], *(right[-1:] if len(right) > 1 else ())]


def _matmul(call: Call) -> Result:
    dtype = DT.INT32 if call.op == "MatMulInteger" else call.dtype()
    return Result(dtype, matmul_shape(call.shape(0), call.shape(1)))


def _qlinear_matmul(call: Call) -> Result:
    return Result(call.dtype(7), matmul_shape(call.shape(0), call.shape(3)))


def gemm_shape(call: Call, second: int = 1) -> list[Expr | None]:
    sides: list[Sequence[Expr | None]] = []
    for index, flag in ((0, "transA"), (second, "transB")):
        shape: Sequence[Expr | None] = call.input(index).shape or (None, None)
        if len(shape) != 2:
            raise UndecidedError(f"{describe(call.node)} has an operand that is no matrix")
        sides.append(shape[::-1] if call.attr(flag, 0) else shape)
    (rows, inner), (other_inner, columns) = sides
    if inner is not None and other_inner is not None:
        agree([inner, other_inner])
    return [rows, columns]


def _gemm(call: Call) -> Result:
    return Result(call.dtype(), gemm_shape(call))


def _einsum(call: Call) -> Result:
    left, arrow, right = call.required("equation").replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(call.inputs):
        raise MisfitError("its equation does not match its operands")
    dims: dict[str, list[list[Expr]]] = defaultdict(list)
    for index, term in enumerate(terms):
        shape = list(call.shape(index))
        before, dots, after = term.partition("...")
        spare = len(shape) - len(before) - len(after)
        if spare < 0 or (spare and not dots):
            raise MisfitError(f"{term!r} does not fit {len(shape)} dims")
        dims["."].append(shape[len(before) : len(before) + spare])
        for letter, dim in zip(
            before + after, shape[: len(before)] + shape[len(before) + spare :], strict=True
        ):
            dims[letter].append([dim])
    if not arrow:
        right = "." + "".join(sorted(letter for letter in dims if letter != "." and left.count(letter) == 1))
    return Result(
        call.dtype(), [dim for label in right.replace("...", ".") for dim in broadcast(dims[label])]
    )


_FOLDS: dict[str, Callable[[Call, Sequence[Expr]], Expr]] = {
    "ReduceSum": lambda call, items: total(items),
    "ReduceProd": lambda call, items: product(items),
    "ReduceMin": lambda call, items: call.extremum("min", items),
    "ReduceMax": lambda call, items: call.extremum("max", items),
}


def _reduce(call: Call) -> Result:
    axes, keep = call.numbers(1, "axes"), call.attr("keepdims", 1)
    if axes == [] and call.attr("noop_with_empty_axes", 0):
        return Result(call.dtype(), call.shape())
    if axes == [] and not keep and call.input(0).shape is None:
        return Result(call.dtype(), ())
    data = call.shape()
    if axes is None:
        if not keep and len(call.exprs(1)) > 1:
            raise UndecidedError(f"the axes of {describe(call.node)} are unknown, and may repeat")
        return Result(
            call.dtype(), [dim if dim == ONE else None for dim in data] if keep else [None] * (len(data) - 1)
        )
    reduced = {call.axis(axis, len(data)) for axis in axes} if axes and data else set(range(len(data)))
    shape = [ONE if axis in reduced else dim for axis, dim in enumerate(data) if keep or axis not in reduced]
    integers = call.input(0).integers()
    if not integers or call.op not in _FOLDS or any(dim != ONE for dim in shape):
        return Result(call.dtype(), shape)
    if sum(item.complexity() for item in integers if item.constant is None) > 24:  # a product would explode
        return Result(call.dtype(), shape)
    folded = _FOLDS[call.op](call, integers)
    numbers = [item for item in (*integers, folded) if item.constant is not None]
    is_known = call.op in ("ReduceMin", "ReduceMax") or survives_doubles(call, numbers)
    return Result(call.dtype(), shape, [fit(call, folded, call.dtype()) if is_known else None])


def _arg_extremum(call: Call) -> Result:
    shape = call.shape()
    axis = call.axis(call.attr("axis", 0), len(shape))
    return Result(DT.INT64, [*shape[:axis], *[ONE] * call.attr("keepdims", 1), *shape[axis + 1 :]])


def recurrent(call: Call) -> list[Result]:
    first, second = (call.input(0).shape or (None, None))[:2]
    directions = 2 if call.attr("direction") == "bidirectional" else 1
    hidden = call.attr("hidden_size") or call.shape(2, min_rank=3)[2]
    if call.attr("layout", 0):
        sequence, state = [first, second, directions, hidden], [first, directions, hidden]
    else:
        sequence, state = [first, directions, second, hidden], [directions, second, hidden]
    return [Result(call.dtype(), shape) for shape in (sequence, state, state)]


def _attention(call: Call) -> list[Result]:
    query, key, value = (call.shape(index, min_rank=3) for index in range(3))
    batch = query[0]
    if len(query) == 3:
        heads, groups = Expr.of(call.required("q_num_heads")), Expr.of(call.required("kv_num_heads"))
        key_size, value_size = key[2] // groups, value[2] // groups
        output = [batch, query[1], heads * value_size]
    else:
        heads, groups, key_size, value_size = query[1], key[1], key[-1], value[-1]
        output = [*query[:3], value_size]
    length = key[-2] + call.shape(4, min_rank=4)[2] if call.has(4) else key[-2]
    return [
        Result(call.dtype(), output),
        Result(call.dtype(), [batch, groups, length, key_size]),
        Result(call.dtype(2), [batch, groups, length, value_size]),
        Result(call.dtype(), [batch, heads, query[-2], length]),
    ]


RULES: dict[str, Rule] = {
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(["RNN", "GRU", "LSTM"], recurrent),
    "MatMul": _matmul,
    "MatMulInteger": _matmul,
    "QLinearMatMul": _qlinear_matmul,
    "Gemm": _gemm,
    "Einsum": _einsum,
    "ArgMax": _arg_extremum,
    "ArgMin": _arg_extremum,
    "Attention": _attention,
}
