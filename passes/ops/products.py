"""Products of matrices."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from passes.ops.record.broadcasting import agree, broadcast
from passes.ops.record.following import Followed, aligned
from passes.ops.record.needs import Needs, broadcasts, equal, stretches
from passes.ops.record.op import (
    MICROSOFT,
    NOT_COMPILED,
    PRODUCT_COST,
    NeedsRule,
    Op,
    ShapeRule,
    like_first,
    takes,
)
from passes.ops.record.roles import Kind
from passes.ops.record.traits import NO_TRAITS, T, Trait
from passes.ops.record.view import MisfitError, NodeView, Shape, UndecidedError, describe
from passes.symbolic.expr import ONE, Expr, product
from passes.symbolic.info import Output


def matmul_dims(left: Sequence[Expr], right: Sequence[Expr]) -> list[Expr]:
    if not left or not right:
        raise MisfitError("it cannot multiply scalars")
    agree([left[-1], right[-2] if len(right) > 1 else right[0]])
    return [*broadcast([left[:-2], right[:-2]]), *left[-2:-1], *(right[-1:] if len(right) > 1 else ())]


def _matmul_shape(view: NodeView) -> Output:
    return Output(view.dtype(), matmul_dims(view.shape(0), view.shape(1)))


def _matmul_needs(view: NodeView) -> Needs:
    """Equal inner dims, and batch dims that broadcast."""
    return multiplied(view[0], view[1])


def _matmul_follows(view: NodeView, axis: int) -> Followed:
    if min(len(view[0]), len(view[1])) < 2 or axis == len(view.result()) - 1:
        return None
    return {0: len(view[0]) - 2} if axis == len(view.result()) - 2 else aligned(view, axis)


def multiplied(left: Shape, right: Shape) -> Needs:
    yield from equal(left[-1], right[-min(2, len(right))])
    yield from broadcasts(left[:-2], right[:-2])


def _fused_shape(view: NodeView) -> Output:
    sides = []
    for index, side in enumerate("AB"):
        shape = list(view.shape(index))
        if view.attribute(f"transBatch{side}") and len(shape) > 2:
            shape = [*shape[1:-1], shape[0], shape[-1]]
        if view.attribute(f"trans{side}"):
            shape[-2:] = shape[-2:][::-1]
        sides.append(shape)
    return Output(view.dtype(), matmul_dims(*sides))


def _fused_needs(view: NodeView) -> Needs:
    """Equal inner dims, and batch dims that broadcast."""

    def operand(place: int, flag: str) -> Shape:
        shape = view[place]
        return (*shape[:-2], *reversed(shape[-2:])) if view.attribute(flag) else shape

    return multiplied(operand(0, "transA"), operand(1, "transB"))


def gemm_dims(view: NodeView, second: int = 1) -> list[Expr | None]:
    sides: list[Sequence[Expr | None]] = []
    for index, flag in ((0, "transA"), (second, "transB")):
        shape: Sequence[Expr | None] = view.input(index).shape or (None, None)
        if len(shape) != 2:
            raise UndecidedError(f"{describe(view.node)} has an operand that is no matrix")
        sides.append(shape[::-1] if view.attribute(flag) else shape)
    (rows, inner), (other_inner, columns) = sides
    if inner is not None and other_inner is not None:
        agree([inner, other_inner])
    return [rows, columns]


def _gemm_shape(view: NodeView) -> Output:
    return Output(view.dtype(), gemm_dims(view))


def gemm_needs(view: NodeView, second: int = 1, bias: int = 2) -> Needs:
    """Equal inner dims, and a bias that broadcasts."""
    yield from equal(view[0][not view.attribute("transA")], view[second][bool(view.attribute("transB"))])
    yield from stretches(view[bias], view.result())


def _einsum_shape(view: NodeView) -> Output:
    left, arrow, right = view.required("equation").replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(view.inputs):
        raise MisfitError("its equation does not match its operands")
    dims: dict[str, list[list[Expr]]] = defaultdict(list)
    for index, term in enumerate(terms):
        shape = list(view.shape(index))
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
    return Output(
        view.dtype(), [dim for label in right.replace("...", ".") for dim in broadcast(dims[label])]
    )


def _einsum_needs(view: NodeView) -> Needs:
    """Dims of one label that broadcast."""
    terms = view.attribute("equation").replace(" ", "").partition("->")[0].split(",")
    earlier: dict[str | int, list[Expr]] = {}
    for term, shape in zip(terms, view, strict=True):
        before, _, after = term.partition("...")
        labels: list[str | int] = [*before, *range(len(before) + len(after) - len(shape), 0), *after]
        own: dict[str | int, Expr] = {}
        for label, dim in zip(labels, shape, strict=True):
            yield from equal(own.setdefault(label, dim), dim)
        for label, dim in own.items():
            for other in earlier.setdefault(label, []):
                yield from broadcasts([other], [dim])
            earlier[label].append(dim)


def _work(view: NodeView) -> Expr:
    return product(view.result()) * (view[0][-1 - view.attribute("transA")] if view[0] else ONE)


def matrix_terms(view: NodeView, weights: int = 1) -> int:
    dims = [dim.constant or 1 for dim in view[weights]] or [1]
    return dims[-1] if len(dims) == 1 or view.attribute("transB") else dims[-2]


def matrix_product(
    names: str,
    shape: ShapeRule,
    needs: NeedsRule | None,
    traits: Trait = NO_TRAITS,
    weights: int = 1,
    **rest: Any,
) -> Op:
    """`weights` is the place of the second matrix."""
    terms = partial(matrix_terms, weights=weights)
    return Op(names, shape, needs, T.CONTRACTION | traits, cost=PRODUCT_COST, work=_work, terms=terms, **rest)


WEIGHT_AND_BIAS = {1: Kind.SUMMED, 2: Kind.BIAS}

RECORDS = (
    matrix_product(
        "MatMul",
        _matmul_shape,
        _matmul_needs,
        T.PROJECTS,
        values=WEIGHT_AND_BIAS,
        factors=2,
        follows=_matmul_follows,
    ),
    matrix_product("Gemm", _gemm_shape, gemm_needs, T.PROJECTS, values=WEIGHT_AND_BIAS, factors=2),
    matrix_product("Einsum", _einsum_shape, _einsum_needs, factors=2),
    matrix_product(
        "FusedMatMul",
        _fused_shape,
        _fused_needs,
        T.PROJECTS | T.TAKES_FLOAT32,
        domain=MICROSOFT,
        attributes=takes("alpha", "transA", "transB", transBatchA=[0], transBatchB=[0]),
        factors=2,
    ),
    matrix_product("FusedGemm", _gemm_shape, NOT_COMPILED, domain=MICROSOFT, factors=2),
    Op("Inverse", like_first, NOT_COMPILED, domain=MICROSOFT),
)
