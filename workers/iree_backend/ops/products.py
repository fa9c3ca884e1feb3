"""Matrix products."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial, reduce

import onnx_ir as ir

from passes.shapes import Expr
from passes.symbolic.expr import ONE, ZERO, product
from workers.iree_backend.kernels.cpus import FLOATS
from workers.iree_backend.kernels.selection.geometry import Geometry
from workers.iree_backend.kernels.selection.multiplying import Factors, multiplied
from workers.iree_backend.kernels.selection.sums import sums_of_floats
from workers.iree_backend.kernels.writing.terms import Term
from workers.iree_backend.kernels.writing.views import UnfitError, View, static
from workers.iree_backend.mlir.elements import DOUBLE, FLOAT
from workers.iree_backend.ops.attention.pattern import attention_kernel
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.kernels import ByKernel, KernelSite, as_float
from workers.iree_backend.ways.rewrites import Composite, Replacement, Rewrite, RewriteSite
from workers.iree_backend.ways.site import Site

LONGEST_NARROW_SUM = 32768
"""Above the widths of language models, whose products must stay fast."""
_SWAP = (0, 2, 1, 3)


def of_matrices(site: KernelSite, weights_at: int) -> Geometry:
    site.require_weights(weights_at)
    left, right, shape = site.shape_of(0), site.shape_of(weights_at), site.result_shape
    if len(right) < 2 or product(right[:-2]) != ONE:
        raise UnfitError("the weights are not one matrix")
    flips = [bool(site.attribute(name)) for name in ("transA", "transB")]
    depth, columns = static(*right[-2:][:: -1 if flips[1] else 1])
    rows = product(shape[:-1])
    if left[0 if flips[0] else -1] != Expr.of(depth):
        raise UnfitError("only a run can tell whether the sizes fit")

    def matrix(term: Term, is_flipped: bool, shape: Sequence[Expr | int]) -> Term:
        return (term.transposed((1, 0)) if is_flipped else term).reshaped(list(map(Expr.of, shape)))

    return Geometry(
        *(rows, (), 1, (), depth, columns),
        source=lambda term: matrix(term, flips[0], (rows, depth)),
        weights=lambda term: matrix(term, flips[1], (1, depth, columns)),
        result=lambda view: view.reshaped(shape),
        channel_axis=-1,
    )


def _by_weights(site: KernelSite) -> Term:
    return sums_of_floats(site.planner, of_matrices(site, 1), as_float(site.term(0)), as_float(site.term(1)))


def _by_weights_of_heads(site: KernelSite) -> View:
    """A matrix of weights for each head, which the batch repeats, is a product with groups."""
    site.require_weights(1)
    left, right, shape = site.shape_of(0), site.shape_of(1), site.result_shape
    if min(len(left), len(right)) < 3 or left[:-2] != shape[:-2] or left[-1] != right[-2]:
        raise UnfitError("its operands are not two stacks of matrices that are known to fit")
    count, rows, depth, columns = product(shape[:-2]), shape[-2], *right[-2:]
    weights = (
        as_float(site.term(1)).broadcast((*shape[:-2], depth, columns)).reshaped((count, depth, columns))
    )
    heads = next(
        (view.axes[0][-1][0] for view in weights.views() if view.axes[0] and view.axes[0][-1][1] != ZERO), ONE
    )
    batch = count // heads
    weights = weights.reshaped((batch, heads, depth, columns))
    if not weights.is_even_along(0):
        raise UnfitError("the weights differ along the batch")
    groups, *matrix = static(heads, depth, columns)
    geometry = Geometry(
        *(batch * rows, (), groups, (), matrix[0], matrix[1]),
        source=lambda x: (
            x.reshaped((batch, heads, rows, depth)).transposed(_SWAP).reshaped((batch * rows, heads * depth))
        ),
        weights=lambda term: term.corner((1, 2, 3)),
        result=lambda view: view.reshaped((batch, rows, heads, columns)).transposed(_SWAP).reshaped(shape),
        channel_axis=-1,
    )
    return site.computed(
        multiplied(
            site.planner,
            geometry,
            Factors(FLOATS, geometry.source(as_float(site.term(0))), geometry.weights(weights)),
        )
    )


def _gemm_kernel(site: KernelSite) -> View:
    y, alpha, beta = _by_weights(site), site.attribute("alpha", 1), site.attribute("beta", 1)
    y = y if alpha == 1 else y * alpha
    if site.has(2) and beta:
        y = y + (site.real(2) if beta == 1 else site.real(2) * beta)
    return site.computed(y)


def _is_long(site: Site, terms: int | None) -> bool:
    return site.has_doubles and site.dtype(site[0]) == FLOAT and (terms or 0) > LONGEST_NARROW_SUM


def _in_doubles_if_long(
    site: RewriteSite, terms: int | None, *given: ir.Value, **attributes: object
) -> Replacement:
    """IREE adds all the terms into one float32, where they drift. `given` stand for the node's operands."""
    if not _is_long(site, terms):
        raise UnfitError("its sums need no float64, or the target has none")
    operands = [site.cast(value, DOUBLE) for value in given or site.node.inputs if value is not None]
    return site.cast(site.op(site.node.op_type, *operands, **attributes), FLOAT)


def _stretched(site: RewriteSite, value: ir.Value, other: ir.Value) -> ir.Value:
    """IREE broadcasts two batch dims to the larger, which is wrong for 1 and 0."""
    own, others = site.dims(value), site.dims(other)
    grown = [at for at in range(-min(len(own), len(others)), -2) if own[at] == 1 and others[at] is None]
    if not grown:
        return value
    sizes = (site.size(other if at in grown else value, at) for at in range(-len(own), 0))
    return site.op("Expand", value, site.op("Concat", *sizes, axis=0))


def _matmul(site: RewriteSite) -> Replacement:
    """IREE refuses a vector beside a batch of matrices."""
    op, ranks = site.op, (site.rank(site[0]), site.rank(site[1]))
    if min(ranks) > 1 or max(ranks) < 3:
        left, right = _stretched(site, site[0], site[1]), _stretched(site, site[1], site[0])
        terms = site.dims(site[0])[-1]
        if (left, right) != (site[0], site[1]) and not _is_long(site, terms):
            return op("MatMul", left, right)
        return _in_doubles_if_long(site, terms, left, right)
    if ranks[0] == 1:
        return op("Squeeze", op("MatMul", op("Unsqueeze", site[0], [0]), site[1]), [ranks[1] - 2])
    return op("Squeeze", op("MatMul", site[0], op("Unsqueeze", site[1], [1])), [ranks[0] - 1])


def _gemm(site: RewriteSite) -> Replacement:
    """With a beta of 0 the third operand is not read, so a NaN in it must not show."""
    if site.has(2) and site.attribute("beta", 1) == 0:
        return site.op("Gemm", site[0], site[1], **site.attributes("beta"))
    terms = site.dims(site[0])[0 if site.attribute("transA") else 1]
    return _in_doubles_if_long(site, terms, **site.attributes())


def _as_matmul(site: RewriteSite) -> Replacement:
    """An Einsum of two operands that sums what both have. Its transposes cost a kernel nothing."""
    terms = re.fullmatch(r"([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]+)", site.attribute("equation").replace(" ", ""))
    if terms is None or site.dtype(site[0]) != FLOAT:
        raise UnfitError("it is no plain product of two floats")
    left, right, result = terms.groups()
    dims = {
        (each, dim) for at in (0, 1) for each, dim in zip(terms[at + 1], site.symbolic(site[at]), strict=True)
    }
    has_repeats = any(len(set(term)) < len(term) for term in (left, right))
    if has_repeats or len(dims) > len(set(left + right)) or not set(left) ^ set(right) <= set(result):
        raise UnfitError("it takes a diagonal, may broadcast, or sums one operand alone")
    stacks = [each for each in result if each in left and each in right]
    rows, columns = ("".join(each for each in result if each not in other) for other in (right, left))
    summed = "".join(each for each in left if each not in result)

    def size(letters: str) -> ir.Value:
        sizes = (
            site.size(site[0], left.index(c)) if c in left else site.size(site[1], right.index(c))
            for c in letters
        )
        return reduce(partial(site.op, "Mul"), sizes, site.constant([1]))

    def regrouped(value: ir.Value, before: Sequence[str], after: Sequence[str]) -> ir.Value:
        """Each dim stands for some letters."""
        if list(before) == list(after):
            return value
        return site.op("Reshape", value, site.op("Concat", *map(size, after), axis=0), allowzero=1)

    def ordered(value: ir.Value, before: str, after: str) -> ir.Value:
        return value if before == after else site.op("Transpose", value, perm=list(map(before.index, after)))

    def matrices(position: int, *last: str) -> ir.Value:
        order = "".join((*stacks, *last))
        return regrouped(ordered(site[position], terms[position + 1], order), order, [*stacks, *last])

    made, order = (
        site.op("MatMul", matrices(0, rows, summed), matrices(1, summed, columns)),
        [*stacks, rows, columns],
    )
    return ordered(regrouped(made, order, "".join(order)), "".join(order), result)


def _einsum(site: RewriteSite) -> Replacement:
    """IREE takes a result that is not stated for a scalar."""
    operands, arrow, result = site.attribute("equation").replace(" ", "").partition("->")
    if not arrow:
        once = sorted(
            letter for letter, count in Counter(operands).items() if count == 1 and letter.isalpha()
        )
        result = "..." * ("..." in operands) + "".join(once)
    sizes: dict[str, int | None] = {}
    for place, term in enumerate(operands.split(",")):
        (head, _, tail), dims = term.partition("..."), site.dims(site[place])
        sizes |= dict(zip(head, dims, strict=False)) | dict(zip(tail[::-1], dims[::-1], strict=False))
    terms = math.prod(size or 1 for letter, size in sizes.items() if letter not in result)
    equation = f"{operands}->{result}"
    if arrow or _is_long(site, terms):
        return _in_doubles_if_long(site, terms, equation=equation)
    return site.op("Einsum", *site.node.inputs, equation=equation)


def _fused_matmul(site: RewriteSite) -> Replacement:
    if site.attribute("transBatchA") or site.attribute("transBatchB"):
        raise UnfitError("it transposes a batch")

    def operand(position: int, flag: str) -> ir.Value:
        rank = site.rank(site[position])
        if rank < 2 or not site.attribute(flag):
            return site[position]
        return site.op("Transpose", site[position], perm=[*range(rank - 2), rank - 1, rank - 2])

    product, alpha = site.op("MatMul", operand(0, "transA"), operand(1, "transB")), site.attribute("alpha", 1)
    return product if alpha == 1 else site.op("Mul", product, alpha)


ENTRIES = {
    "Einsum": Entry(Composite(_as_matmul), Rewrite(_einsum), Iree()),
    "Gemm": Entry(ByKernel(_gemm_kernel), Rewrite(_gemm), Iree(), takes_old_opsets=True),
    "MatMul": Entry(
        ByKernel(attention_kernel),
        ByKernel(lambda site: site.computed(_by_weights(site))),
        ByKernel(_by_weights_of_heads),
        Rewrite(_matmul),
        Iree(),
        takes_old_opsets=True,
    ),
    "com.microsoft::FusedMatMul": Entry(Composite(_fused_matmul), Iree()),
}
