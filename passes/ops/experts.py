"""Mixtures of experts. Each token goes through the few pairs of products that have its highest scores."""

from typing import NamedTuple

from passes.ops.quantised.packed import block_scale
from passes.ops.record.needs import Needs, at_most, equal, multiple
from passes.ops.record.op import LAYER_COST, MICROSOFT, Op, like_first, takes
from passes.ops.record.roles import Kind, Role, RoleRule
from passes.ops.record.traits import NO_TRAITS, T
from passes.ops.record.view import NodeView
from passes.symbolic.expr import Expr, extremum, product


class Projection(NamedTuple):
    """The places of one product's operands. Each has the experts along its first axis."""

    weights: int
    bias: int
    scales: int = -1
    zero_points: int = -1


PROJECTIONS = {
    "MoE": (Projection(2, 3), Projection(4, 5)),
    "QMoE": (Projection(2, 4, 3, 11), Projection(5, 7, 6, 12)),
}
MIXING_WEIGHTS = 14
"""The place of those that stand in for the softmax of the scores."""
_WORK_OF_A_WEIGHT = 32
"""In multiplications, for onnxruntime to fetch and unpack it."""


def weight_bits(view: NodeView) -> int:
    """32 for floats."""
    return int(view.attribute("expert_weight_bits", 4)) if view.op == "QMoE" else 32


def _depth(view: NodeView, places: Projection) -> Expr:
    return view[places.weights][2] * (8 // weight_bits(view) or 1)


def _shaped(view: NodeView, place: int, *wanted: Expr) -> Needs:
    if place >= 0 and view.has(place):
        for dim, size in zip(view[place], wanted, strict=True):
            yield from equal(dim, size)


def _mixture_needs(view: NodeView) -> Needs:
    """A score for each token and expert, at least `k` experts, and weights that fit."""
    (*tokens, width), (up, down), bits = view[0], PROJECTIONS[view.op], weight_bits(view)
    experts, block = view[up.weights][0], view.attribute("block_size")
    for place in (1, MIXING_WEIGHTS):
        yield from _shaped(view, place, product(tokens), experts)
    yield from at_most(view.attribute("k", 1), experts, "there must be k experts")
    yield from equal(_depth(view, up), width)
    inner = _depth(view, down) * (2 if view.attribute("activation_type") == "swiglu" else 1)
    for places, columns in ((up, inner), (down, width)):
        yield from _shaped(view, places.weights, experts, columns, view[places.weights][2])
        yield from _shaped(view, places.bias, experts, columns)
        yield from multiple(_depth(view, places), block or 1, "the length of an expert's row")
        *rows, last = (columns, _depth(view, places) // block) if block else (columns,)
        yield from _shaped(view, places.scales, experts, *rows, last)
        yield from _shaped(view, places.zero_points, experts, *rows, (last * bits + 7) // 8)


def _work(view: NodeView) -> Expr:
    both = PROJECTIONS[view.op]
    weights = view[both[0].weights][1] * _depth(view, both[0]) + view[0][-1] * _depth(view, both[1])
    routes = view[1][0] * int(view.attribute("k", 1))
    return weights * (routes + extremum("min", [routes, view[1][1]]) * _WORK_OF_A_WEIGHT)


def _roles(places: Projection) -> dict[int, Kind | RoleRule]:
    def terms(view: NodeView) -> int:
        return _depth(view, places).constant or 1

    if places.scales < 0:
        return {places.weights: lambda view: Role(Kind.SUMMED, terms=terms(view))}
    return {
        places.weights: Kind.PACKED,
        places.scales: lambda view: block_scale(weight_bits(view), terms(view)),
        places.zero_points: Kind.PACKED,
        MIXING_WEIGHTS: Kind.POSITIVE,
    }


def _mixture(name: str, traits: T, **attributes: list[object] | None) -> Op:
    up, down = map(_roles, PROJECTIONS[name])
    shared = takes(
        *("k", "normalize_routing_weights", "swiglu_fusion", "swiglu_limit"),
        *("activation_alpha", "activation_beta"),
        activation_type=["gelu", "identity", "relu", "silu", "swiglu"],
        swiglu_limit_after_activation=[0],
        use_sparse_mixer=[0],
    )
    return Op(
        *(name, like_first, _mixture_needs, T.ROUTES | T.TAKES_FLOAT32 | traits),
        domain=MICROSOFT,
        attributes=shared | attributes,
        values={1: Kind.SCORE} | up | down,
        cost=LAYER_COST,
        work=_work,
    )


RECORDS = (
    _mixture("MoE", NO_TRAITS),
    _mixture(
        "QMoE",
        T.QUANTISED,
        accuracy_level=None,
        block_size=[0, 16, 32, 64, 128, 256],
        expert_weight_bits=[2, 4, 8],
        quant_type=["int"],
        weights_prepacked=[-1, 0],
    ),
)
