"""Mixtures of experts. Both ways read only the weights of the chosen, and keep activations in float32."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from onnx_ir import DataType

from passes.ops.experts import MIXING_WEIGHTS, PROJECTIONS, Projection, weight_bits
from passes.shapes import Expr
from passes.symbolic.expr import extremum, product
from workers.iree_backend.kernels.families.experts import ExpertProduct, Reaches, Stack, Staging
from workers.iree_backend.kernels.families.routing import Choosing, Grouping, Reader, Router
from workers.iree_backend.kernels.writing.terms import Term, apply, load, number
from workers.iree_backend.kernels.writing.views import View
from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.mlir.elements import FLOAT, INT64
from workers.iree_backend.mlir.fast_functions import above, below, sigmoid, tanh
from workers.iree_backend.mlir.sizes import Index
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.kernels import ByKernel, KernelSite, as_float
from workers.iree_backend.ways.objections import first_lacking
from workers.iree_backend.ways.procedures import NodeWriter, Procedure
from workers.iree_backend.ways.site import Site

_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "gelu": lambda x: x * 0.5 * (tanh(x * (x * x * 0.044715 + 1) * math.sqrt(2 / math.pi)) + 1),
    "identity": lambda x: x,
    "relu": lambda x: above(x, 0),
    "silu": lambda x: x * sigmoid(x),
}


@dataclass(frozen=True)
class _Mixture:
    """What both ways read from a node."""

    site: Site

    @property
    def projections(self) -> tuple[Projection, Projection]:
        return PROJECTIONS[self.site.node.op_type]

    @property
    def router(self) -> Router:
        site = self.site
        # onnxruntime's QMoE takes a softmax of the chosen alone, whatever the attribute says.
        always = site.node.op_type == "QMoE" and not site.has(MIXING_WEIGHTS)
        normalises = always or site.attribute("normalize_routing_weights") == 1
        return Router(site.dims_at(2)[0] or 0, site.attribute("k", 1), normalises)

    @property
    def operands_each(self) -> int:
        """Of the activation. A gate and its partner are neighbours."""
        return 2 if self.site.attribute("activation_type") == "swiglu" else 1

    def activation(self, x: Value, partner: Value | None = None) -> Value:
        attribute = self.site.attribute
        if partner is None:
            return _ACTIVATIONS[attribute("activation_type", "relu")](x)
        limit: float = attribute("swiglu_limit", math.inf)
        gate, partner = below(x, limit), above(below(partner, limit), -limit)
        opening = sigmoid(gate * attribute("activation_alpha", 1.0))
        return gate * opening * (partner + float(attribute("activation_beta", 0.0)))

    def stack(self, places: Projection) -> Stack:
        site, bits = self.site, weight_bits(self.site.shapes.view(self.site.node))
        _, columns, length = (dim or 0 for dim in site.dims_at(places.weights))
        return Stack(columns, length * (8 // bits or 1), bits, site.attribute("block_size", 0))


def _kernels(site: KernelSite) -> View:
    mixture, planner, cpu = _Mixture(site), site.planner, site.planner.cpu
    router, (*outer, width) = mixture.router, site.result_shape
    tokens, experts, chosen = product(outer), Expr.of(router.experts), Expr.of(router.chosen)
    routes, groups = tokens * chosen, extremum("min", [tokens * chosen, experts])
    floats, integers = Term("total", FLOAT), Term("total", INT64)

    given = as_float(site.term(MIXING_WEIGHTS)) if site.has(MIXING_WEIGHTS) else None
    choosing = Choosing(
        cpu=cpu,
        rows=tokens,
        columns=experts * chosen,
        router=router,
        scores=as_float(site.term(1)),
        weights=given,
    )
    picked, shares = planner.add(choosing, integers, [routes]), planner.further(floats, [routes])
    grouping = Grouping(cpu=cpu, rows=routes, experts=router.experts, chosen=picked, groups=groups)
    order, table = planner.add(grouping, integers, [routes]), planner.further(integers, [groups, Expr.of(3)])

    def projected(places: Projection, source: Term, is_first: bool) -> Term:
        stack, rows = mixture.stack(places), tokens if is_first else routes
        reaches, columns = Reaches.of(stack, cpu), Expr.of(stack.columns)

        def operand(place: int, *outer: Expr) -> Term:
            own = site.term(place).reshaped([*outer, product(site.shape_of(place)) // product(outer)])
            return own if own.dtype == DataType.UINT8 else as_float(own)

        staging = Staging(
            cpu=cpu,
            rows=rows,
            columns=Expr.of(reaches.count * reaches.length),
            source=source,
            reaches=reaches,
            activation=_ACTIVATIONS["identity"] if is_first else mixture.activation,
            operands_each=1 if is_first else mixture.operands_each,
        )
        is_packed = stack.bits < 32
        kernel = ExpertProduct(
            cpu=cpu,
            rows=routes,
            columns=columns,
            staged=planner.add(staging, floats, (rows, staging.columns)),
            routes_each=router.chosen if is_first else 1,
            order=order,
            groups=table,
            reaches=reaches,
            weights=operand(places.weights, experts * columns),
            scales=operand(places.scales, experts * columns) if is_packed else None,
            zero_points=operand(places.zero_points) if is_packed and site.has(places.zero_points) else None,
            bias=operand(places.bias, experts) if site.has(places.bias) else number(0),
        )
        return load(planner.add(kernel, floats, (routes, columns)))

    up, down = mixture.projections
    x = as_float(site.term(0)).reshaped((tokens, Expr.of(mixture.stack(up).depth)))
    shape = (tokens, chosen, width)
    weighted = projected(down, projected(up, x, True), False).reshaped(shape) * load(
        shares.reshaped((tokens, chosen, Expr.of(1))).broadcast(shape)
    )
    if router.chosen == 1:
        return site.computed(weighted.reshaped(site.result_shape))
    total = planner.compute(apply("sum", weighted), shape, [1], collapses=True)
    return total.reshaped(site.result_shape)


def _loops(w: NodeWriter) -> Array:
    mixture, tokens = _Mixture(w.site), w[1].shape[0]
    router, (up, down), each = mixture.router, mixture.projections, mixture.operands_each
    experts, shares = (w.scratch(dtype, tokens * router.chosen) for dtype in (INT64, FLOAT))
    with w.kernel(tokens, router.experts * router.chosen) as token:

        def keep(place: Index, expert: Value, weight: Value) -> None:
            experts[token * router.chosen + place], shares[token * router.chosen + place] = expert, weight

        def reader(place: int) -> Reader:
            return lambda expert: w[place][token, expert]

        share = router.route(
            w.block, reader(1), reader(MIXING_WEIGHTS) if w.site.has(MIXING_WEIGHTS) else None, keep
        )
        with w.loop((token + 1) * router.chosen, start=token * router.chosen) as route:
            shares[route] = share(shares[route])

    def projected(places: Projection, x: Array, x_row: Value, route: Value, column: Index) -> Value:
        stack, expert = mixture.stack(places), experts[route]
        row, total = expert * stack.columns + column, [w.block.constant(0, FLOAT)]
        with w.loop(stack.depth, carried=total) as at:
            if stack.bits == 32:
                weight = w[places.weights][row * stack.depth + at]
            else:
                block, points = at // (stack.block or stack.depth), w.optional(places.zero_points)
                zero = stack.zero_point(points.load, expert, column, block) if points else 1 << stack.bits - 1
                steps = stack.field(w[places.weights].load, row * stack.depth + at) - zero
                weight = steps * w[places.scales][row * stack.blocks + block]
            total[0] += x[x_row * stack.depth + at] * weight
        return total[0] + w[places.bias][row] if w.site.has(places.bias) else total[0]

    def activated(route: Value, column: Value) -> Value:
        sums = (projected(up, w[0], route // router.chosen, route, column * each + n) for n in range(each))
        return mixture.activation(*sums)

    def mixed(*index: Value) -> Value:
        first, total = w.flat(index[:-1], w[0].shape[:-1]) * router.chosen, [w.block.constant(0, FLOAT)]
        with w.loop(first + router.chosen, start=first, carried=total) as route:
            total[0] += shares[route] * projected(down, inner, route, route, index[-1])
        return total[0]

    width, depth = mixture.stack(up).depth, mixture.stack(down).depth
    inner = w.filled(w.scratch(FLOAT, tokens * router.chosen, depth), activated, cost=width * each)
    return w.filled(w.result(w[0].shape), mixed, cost=depth * router.chosen)


def _refusal(site: Site) -> str | None:
    """onnxruntime runs none of the first four on a CPU, so no check could vouch for them."""
    is_gated, is_packed = site.attribute("activation_type") == "swiglu", site.node.op_type == "QMoE"
    fusion, (up, down) = site.attribute("swiglu_fusion", 0), PROJECTIONS[site.node.op_type]
    known = {0, 1, MIXING_WEIGHTS, *up, *down}
    weights = [place for place in (*up, *down) if place >= 0]
    return first_lacking(
        site,
        {
            "a third product, or further scales": site.has(*set(range(len(site.node.inputs))) - known),
            f"swiglu_fusion={fusion}": fusion != 1 if is_gated else fusion and is_packed,
            "codes that have no scales": is_packed and not (site.has(up.scales) and site.has(down.scales)),
            "k below 1": site.attribute("k", 1) < 1,
            "other floats than float32 and float16": site.dtype(site[0]) not in (FLOAT, DataType.FLOAT16),
            "weights whose shape is not static": site.is_dynamic(*weights, dims=slice(None)),
            "empty weights": 0 in site.dims_at(up.weights),
        },
    )


ENTRIES = dict.fromkeys(
    ("com.microsoft::MoE", "com.microsoft::QMoE"),
    Entry(ByKernel(_kernels), Procedure(_loops), refusal=_refusal),
)
