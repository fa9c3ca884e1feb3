"""Matrix products."""

import math
from collections import Counter

import onnx_ir as ir

from workers.iree_backend.rewrites.site import Replacement, Rewrite, Site

LONGEST_NARROW_SUM = 32768
"""Above the widths of language models, whose products must stay fast."""


def _in_doubles_if_long(site: Site, terms: int | None, **attributes: object) -> Replacement:
    """IREE adds all the terms into one float32, where they drift."""
    dtype = site.dtype(site[0])
    if not (site.has_doubles and dtype == ir.DataType.FLOAT and (terms or 0) > LONGEST_NARROW_SUM):
        return None
    operands = [site.cast(value, ir.DataType.DOUBLE) for value in site.node.inputs if value is not None]
    return site.cast(site.op(site.node.op_type, *operands, **attributes), dtype)


def _matmul(site: Site) -> Replacement:
    """IREE refuses a vector beside a batch of matrices."""
    op, ranks = site.op, (site.rank(site[0]), site.rank(site[1]))
    if min(ranks) > 1 or max(ranks) < 3:
        return _in_doubles_if_long(site, site.dims(site[0])[-1])
    if ranks[0] == 1:
        return op("Squeeze", op("MatMul", op("Unsqueeze", site[0], [0]), site[1]), [ranks[1] - 2])
    return op("Squeeze", op("MatMul", site[0], op("Unsqueeze", site[1], [1])), [ranks[0] - 1])


def _gemm(site: Site) -> Replacement:
    """With a beta of 0 the third operand is not read, so a NaN in it must not show."""
    if site.optional(2) is not None and site.attribute("beta", 1) == 0:
        return site.op("Gemm", site[0], site[1], **site.attributes("beta"))
    terms = site.dims(site[0])[0 if site.attribute("transA") else 1]
    return _in_doubles_if_long(site, terms, **site.attributes())


def _einsum(site: Site) -> Replacement:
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
    widened = _in_doubles_if_long(site, terms, equation=equation)
    return (
        widened if widened is not None or arrow else site.op("Einsum", *site.node.inputs, equation=equation)
    )


REWRITES: dict[str, Rewrite] = {"Einsum": _einsum, "Gemm": _gemm, "MatMul": _matmul}
