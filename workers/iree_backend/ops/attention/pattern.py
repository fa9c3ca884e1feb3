"""Recognises attention by its structure: a product, elementwise steps, a softmax, and a second product."""

import contextlib
import math
from dataclasses import replace

import onnx_ir as ir

from passes.graph.edges import element_readers
from passes.shapes import Expr
from passes.symbolic.expr import ONE, product
from workers.iree_backend.kernels.families.attention import Attention, Filler
from workers.iree_backend.kernels.writing.terms import Term, load
from workers.iree_backend.kernels.writing.views import Shape, UnfitError, View, static
from workers.iree_backend.mlir.elements import FLOAT
from workers.iree_backend.ops.attention.masks import spelt_out
from workers.iree_backend.ways.kernels import AsTerm, KernelSite, Knowledge, as_float

_MOST_STEPS = 8
_KEEPING_VALUES = ("Cast", "Identity", "Reshape")


def attention_kernel(site: KernelSite) -> View:
    """`site` is the second product. The nodes before it keep their places, and go if nothing else reads them."""
    known, planner = site.knowledge, site.planner
    if site.term(1).is_constant:
        raise UnfitError("its values are weights")
    softmax, filler = _softmax_behind(known, site[0])
    first, steps = _path_from_product(known, softmax[0], _MOST_STEPS)
    shape = first.result_shape
    if min(len(shape), *map(len, (first.shape_of(0), first.shape_of(1), site.shape_of(1)))) < 2:
        raise UnfitError("an operand is a vector")
    *outer, queries, length = shape
    depth, width = map(Expr.of, static(first.shape_of(0)[-1], site.result_shape[-1]))
    if product(site.result_shape[:-2]) != product(outer) or site.shape_of(0)[-2:] != shape[-2:]:
        raise UnfitError("the values have more heads than the scores")
    leading = (product(outer[:-1]), product(outer[-1:]))

    def operand(term: Term, own: Shape, *last: Expr) -> Term:
        return term.broadcast((*own[:-2], *last)).reshaped((*leading, *last))

    total = Term("product", FLOAT)
    q, scaled = _unscaled(first, 0, total)
    k, scores = _unscaled(first, 1, scaled)
    for step, previous in steps:
        if step.node.op_type in ("Identity", "Reshape"):
            scores = scores.reshaped(step.result_shape)
        else:
            masks = {
                each: spelt_out(known, each, shape[-2:])
                for each in step.node.inputs
                if each and each is not previous
            }
            inside = replace(known, terms=known.terms | masks | {previous: scores})
            scores = KernelSite(step.node, inside).as_term().cast(FLOAT)
    kernel = Attention(
        cpu=planner.cpu,
        rows=product(leading) * queries,
        columns=width,
        queries=planner.in_memory(
            operand(q, shape, queries, depth), (*leading, queries, depth), strided=True
        ),
        keys=operand(k, shape, depth, length).transposed((0, 1, 3, 2)),
        values=operand(as_float(site.term(1)), site.result_shape, length, width),
        length=length,
        product=total,
        scores=scores.reshaped((*leading, queries, length)),
        filler=filler,
        total=Term("total", FLOAT),
    )
    result = planner.add(kernel, kernel.total, (leading[0], queries, leading[1], width)).transposed(
        (0, 2, 1, 3)
    )
    return site.computed(load(result.reshaped(site.result_shape)))


def _maker(known: Knowledge, value: ir.Value) -> KernelSite:
    node = value.producer()
    if node is None or node.domain or value.is_graph_output():
        raise UnfitError("it is no attention")
    return KernelSite(node, known)


def _softmax_behind(known: Knowledge, weights: ir.Value) -> tuple[KernelSite, Filler | None]:
    """With what torch's exports put in the place of NaN, or ONNX's Attention in a row that is all masked."""
    filler, readers = None, 1
    while element_readers(weights) == readers:
        step, readers = _maker(known, weights), 1
        op, shape = step.node.op_type, step.result_shape
        if op == "Softmax" and step.attribute("axis", -1) % len(shape) == len(shape) - 1:
            return step, filler
        if op == "Where" and not filler and product(step.shape_of(1)) == ONE and shape == step.shape_of(2):
            test, weights = _maker(known, step[0]), step[2]
            hides_nan = test.node.op_type == "IsNaN" and test[0] is weights
            if not (hides_nan or _finds_masked_rows(test, weights)):
                break
            filler, readers = Filler(as_float(step.term(1)).corner([]), hides_nan), 1 + hides_nan
        elif op in _KEEPING_VALUES and step.shape_of(0)[-2:] == shape[-2:]:
            as_float(step.term(0))
            weights = step[0]
        else:
            break
    raise UnfitError("no softmax gives the weights, or something else reads them")


def _finds_masked_rows(test: KernelSite, weights: ir.Value) -> bool:
    """Whether it is `ReduceMax(mask) == -inf` along the keys, where `weights` are `Softmax(scores + mask)`."""
    if test.node.op_type != "Equal" or (bound := test.term(1)).op != "number" or bound.number != -math.inf:
        return False
    top, softmax = _maker(test.knowledge, test[0]), _maker(test.knowledge, weights)
    if (top.node.op_type, softmax.node.op_type) != ("ReduceMax", "Softmax") or not top.has(1):
        return False
    added = _maker(test.knowledge, softmax[0]).node
    is_along_keys = top.numbers(1) == [-1] and top.attribute("keepdims", 1)
    return is_along_keys and added.op_type == "Add" and top[0] in added.inputs


def _path_from_product(
    known: Knowledge, scores: ir.Value, most: int
) -> tuple[KernelSite, list[tuple[KernelSite, ir.Value]]]:
    """The product, and each step from it to `scores` with the operand that it has from the step before."""
    step = _maker(known, scores)
    op = step.node.op_type
    if element_readers(scores) == 1 and step.result_type.is_floating_point():
        if op == "MatMul":
            return step, []
        is_step = step.entry.way(AsTerm) is not None or op in _KEEPING_VALUES
        for operand in filter(None, step.node.inputs) if most and is_step else ():
            with contextlib.suppress(UnfitError):
                own, shape = known.shape(operand), step.result_shape
                if own[-2:] == shape[-2:] and product(own) == product(shape):
                    first, steps = _path_from_product(known, operand, most - 1)
                    return first, [*steps, (step, operand)]
    raise UnfitError("no product gives the scores")


def _unscaled(first: KernelSite, position: int, scores: Term) -> tuple[Term, Term]:
    """Moves a constant factor from an operand to the scores, so that the operand is read where it lies."""
    maker = first[position].producer()
    if maker is not None and maker.op_type == "Mul" and not maker.domain:
        step = KernelSite(maker, first.knowledge)
        for operand, factor in ((0, 1), (1, 0)):
            if (number := step.term(factor)).op == "number" and 1e-3 < abs(number.number) <= 1:
                return step.real(operand), scores * number.cast(FLOAT)
    return as_float(first.term(position)), scores
