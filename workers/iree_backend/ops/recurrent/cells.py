"""RNN, GRU and LSTM: one product for the inputs of all time steps, and a procedure for the steps themselves."""

import numpy as np
import onnx_ir as ir

from passes.ops import opaque
from workers.iree_backend.ops.recurrent.steps import recurrence
from workers.iree_backend.ways.entry import Entry, give_entry
from workers.iree_backend.ways.procedures import Procedure
from workers.iree_backend.ways.rewrites import Composite, Replacement, RewriteSite

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL_FUNCTIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_DEFAULT_ARGUMENTS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("relu", "sigmoid", "softplus", "softsign", "tanh"), ()),
    **dict.fromkeys(("affine", "scaledtanh"), (0, 0)),
    "elu": (1,),
    "hardsigmoid": (0.2, 0.5),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (0,),
}
_WIDEST_BLOCK = 16
"""Units that are computed together. The sums of four gates then fill half of AVX2's registers."""


def _projected_first(site: RewriteSite) -> Replacement:
    op, kind, is_batch_first = site.op, site.node.op_type, site.attribute("layout")
    inward, hidden = site.static(site[1]), site.static(site[2])
    if inward is None or hidden is None or 0 in hidden:
        raise NotImplementedError(f"the weights of {kind} must have static shapes")
    sides, rows, features = inward

    def operand(place: int, *, has_batch: bool = False) -> ir.Value | None:
        if (value := site.optional(place)) is None:
            return None
        return site.widened(op("Transpose", value, perm=[1, 0, 2]) if has_batch and is_batch_first else value)

    weights = op("Transpose", op("Reshape", operand(1), [sides * rows, features]), perm=[1, 0])
    results = site.op_with_outputs(
        3 if kind == "LSTM" else 2,
        opaque.RECURRENCE,
        op("MatMul", operand(0, has_batch=True), weights),
        _packed(site, sides, _GATES[kind], hidden[2]),
        *(operand(3), site.optional(4), operand(5, has_batch=True), operand(6, has_batch=True), operand(7)),
        **site.attributes("layout", "hidden_size", "activations", "activation_alpha", "activation_beta"),
        **_functions(site, sides),
        hidden_size=hidden[2],
    )
    site.made[-1].domain = opaque.DOMAIN
    give_entry(site.made[-1], Entry(Procedure(recurrence)))
    if is_batch_first:
        orders = ([2, 0, 1, 3], [1, 0, 2], [1, 0, 2])
        results = [op("Transpose", each, perm=order) for each, order in zip(results, orders, strict=False)]
    return [site.cast(each, site.dtype(site[0])) for each in results]


def _packed(site: RewriteSite, sides: int, gates: int, size: int) -> ir.Value:
    """The recurrent weights in the order that a step reads them: side, block, term, gate, unit."""
    op, width = site.op, min(_WIDEST_BLOCK, 1 << size.bit_length() - 1)
    starts = np.minimum(np.arange(0, size, width), size - width)
    weights = op("Reshape", site.widened(site[2]), [sides, gates, size, size])
    if size % width:
        weights = op("Gather", weights, (starts[:, None] + np.arange(width)).ravel(), axis=2)
    blocks = op("Reshape", weights, [sides, gates, len(starts), width, size])
    return op("Transpose", blocks, perm=[0, 2, 4, 1, 3])


def _functions(site: RewriteSite, sides: int) -> dict[str, list[str] | list[float]]:
    """Each side's activations in turn, with an alpha and a beta for every one."""
    kind = site.node.op_type
    usual = _USUAL_FUNCTIONS[kind] * sides
    names = [name.lower() for name in site.attribute("activations") or usual][: len(usual)]
    if len(names) < len(usual) or not _DEFAULT_ARGUMENTS.keys() >= set(names):
        raise NotImplementedError(f"{kind} has no activations {', '.join(names)}")
    found: dict[str, list[str] | list[float]] = {"functions": names}
    for place, argument in enumerate(("alpha", "beta")):
        given = iter(site.attribute(f"activation_{argument}", ()))
        # onnxruntime's RNN gives one to each function, and its GRU and LSTM only to those that take one.
        defaults = [(0, 0) if kind == "RNN" else _DEFAULT_ARGUMENTS[name] for name in names]
        found[f"{argument}s"] = [float(next(given, each[place]) if each[place:] else 0) for each in defaults]
    return found


ENTRIES = dict.fromkeys(("GRU", "LSTM", "RNN"), Entry(Composite(_projected_first)))
