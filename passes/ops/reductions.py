"""Ops that reduce or accumulate along some axes: sums and extremes, norms, and losses."""

from passes.graph.ops import REDUCTIONS
from passes.ops.needs import Indices, Needs, any_of, at_most, fits, multiple, single, stretches
from passes.ops.record import Op, Operands, alike, contrib, nothing
from passes.shapes import Expr


def _reduce(given: Operands) -> Needs:
    if given.numbers(1) is None:
        rank = Expr.of(len(given[0]))
        yield Indices(1, ((-rank, rank),), "axis")


def _arg_extreme(given: Operands) -> Needs:
    length = given[0][given.attribute("axis")]
    return at_most(any_of(given.result()), length, "the axis to search must not be empty")


def _top_k(given: Operands) -> Needs:
    count = given.element(1) if given.has(1) else Expr.of(given.attribute("k"))
    yield from single(given[1], "k")
    yield from at_most(count, given[0][given.attribute("axis", -1)], "k must not pass the length of its axis")


def _layer_norm(given: Operands) -> Needs:
    for place in (1, 2):
        yield from stretches(given[place], given[0])
    yield from at_most(1, any_of(given[0][given.attribute("axis", -1) :]), "there is nothing to normalise")


def _channel_norm(given: Operands) -> Needs:
    for place in range(1, 5):
        yield from fits(given[place], given[0][1:2] or [1])
    if given.attribute("training_mode"):
        yield from at_most(1, any_of(given[0]), "there is nothing to take statistics of")


def _group_norm(given: Operands) -> Needs:
    groups, graph = given.attribute("num_groups"), given.node.graph
    is_by_group = graph is not None and graph.opset_imports.get("", 21) < 21
    yield from multiple(given[0][1], groups, "the number of channels")
    yield from at_most(1, any_of(given[0][1:]), "there is nothing to normalise")
    for place in (1, 2):
        yield from stretches(given[place], [Expr.of(groups) if is_by_group else given[0][1]])


def _skip_norm(given: Operands) -> Needs:
    yield from fits(given[1][-2:], given[0][-2:])
    yield from stretches(given[1][:-2], given[0][:-2])
    for place in (2, 3, 4):
        yield from fits(given[place], given[0][-1:])


def _loss(given: Operands) -> Needs:
    batch, classes, *space = given[0]
    yield from fits(given[1], (batch, *space))
    yield from fits(given[2], [classes])
    yield from at_most(any_of(given[1]), classes, "it needs at least one class")
    yield Indices(1, ((-classes, classes),), "label", exempt=given.attribute("ignore_index", None))


STANDARD = {
    **dict.fromkeys(REDUCTIONS, Op(_reduce)),
    **alike("Hardmax LRN LogSoftmax LpNormalization MeanVarianceNormalization Softmax", Op(nothing)),
    **alike("ArgMax ArgMin", Op(_arg_extreme)),
    **alike("CumProd CumSum", Op(lambda given: single(given[1], "the axis"))),
    **alike("BatchNormalization InstanceNormalization", Op(_channel_norm)),
    **alike("LayerNormalization RMSNormalization", Op(_layer_norm)),
    **alike("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", Op(_loss)),
    "GroupNormalization": Op(_group_norm),
    "SimplifiedLayerNormalization": contrib(_layer_norm, "axis", "epsilon", stash_type=[1]),
    "TopK": Op(_top_k),
}
CONTRIBUTED = alike("SkipLayerNormalization SkipSimplifiedLayerNormalization", contrib(_skip_norm, "epsilon"))
