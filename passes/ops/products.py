"""Products of matrices."""

from passes.ops.needs import Needs, broadcast, equal, stretches
from passes.ops.record import Op, Operands, Shape, contrib
from passes.shapes import Expr


def multiplied(left: Shape, right: Shape) -> Needs:
    yield from equal(left[-1], right[-min(2, len(right))])
    yield from broadcast(left[:-2], right[:-2])


def gemm(given: Operands, second: int = 1, bias: int = 2) -> Needs:
    yield from equal(given[0][not given.attribute("transA")], given[second][bool(given.attribute("transB"))])
    yield from stretches(given[bias], given.result())


def _fused(given: Operands) -> Needs:
    def operand(place: int, flag: str) -> Shape:
        shape = given[place]
        return (*shape[:-2], *reversed(shape[-2:])) if given.attribute(flag) else shape

    return multiplied(operand(0, "transA"), operand(1, "transB"))


def _einsum(given: Operands) -> Needs:
    terms = given.attribute("equation").replace(" ", "").partition("->")[0].split(",")
    earlier: dict[str | int, list[Expr]] = {}
    for term, shape in zip(terms, given, strict=True):
        before, _, after = term.partition("...")
        labels: list[str | int] = [*before, *range(len(before) + len(after) - len(shape), 0), *after]
        own: dict[str | int, Expr] = {}
        for label, dim in zip(labels, shape, strict=True):
            yield from equal(own.setdefault(label, dim), dim)
        for label, dim in own.items():
            for other in earlier.setdefault(label, []):
                yield from broadcast([other], [dim])
            earlier[label].append(dim)


STANDARD = {
    "Einsum": Op(_einsum),
    "Gemm": Op(gemm),
    "MatMul": Op(lambda given: multiplied(given[0], given[1])),
}
CONTRIBUTED = {
    "FusedMatMul": contrib(_fused, "alpha", "transA", "transB", transBatchA=[0], transBatchB=[0]),
}
