"""Gathers and scatters. The shard's guards have already brought their indices into range."""

from passes.ops import opaque
from passes.shapes import Expr
from passes.symbolic.expr import ZERO
from workers.iree_backend.kernels.writing.lookups import Lookup
from workers.iree_backend.kernels.writing.terms import Term, apply
from workers.iree_backend.kernels.writing.views import UnfitError
from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.mlir.elements import BOOL, FLOAT, INT64
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ops.layout.parts import part_of
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.kernels import AsView, ByKernel, KernelSite
from workers.iree_backend.ways.objections import by_data
from workers.iree_backend.ways.procedures import NodeWriter, Procedure, widened
from workers.iree_backend.ways.rewrites import Replacement, Rewrite, RewriteSite
from workers.iree_backend.ways.site import Site

_ALWAYS_NEW = ("ScatterElements", "ScatterND", "ConstantOfShape")


def _gather_view(site: KernelSite) -> Term:
    """Of one known index."""
    axis = site.attribute("axis", 0) % len(site.shape_of(0))
    size, indices = site.shape_of(0)[axis], site.numbers(1)
    if len(indices) != 1 or (size.constant and not -size.constant <= indices[0] < size.constant):
        raise UnfitError("it is no slice")
    return part_of(site.term(0), axis, size * (indices[0] < 0) + indices[0], Expr.of(1)).reshaped(
        site.result_shape
    )


def _looked_up(site: KernelSite) -> Term:
    """A GatherElements, which its reader's kernel takes in. It keeps its indices in range by itself."""
    shape, data, guard = site.result_shape, site.term(0), site[1].producer()
    site.require_kernel_before(data)
    axis = site.attribute("axis", 0) % len(shape)
    if data.view is None or data.dtype != FLOAT or guard is None or guard.op_type != opaque.KEEP:
        raise UnfitError("its data are no floats in memory, or its indices need no guard")
    view, index = data.view, KernelSite(guard, site.knowledge).term(0).cast(INT64)
    for other in (at for at, size in enumerate(shape) if at != axis and size != view.shape[at]):
        view = view.sliced(other, ZERO, shape[other])
    lookup = Lookup(view, [axis], shape)
    length = lookup.size(view.shape[axis])
    index = apply("select", apply("slt", index, 0, result=BOOL), index + length, index)
    return lookup.element([lookup.offset(axis, apply("max", apply("min", index, length - 1), 0))])


def _into_a_copy(site: RewriteSite) -> Replacement:
    """IREE scatters in place, and may do so into a shard's input, which the caller or a later cluster still reads.

    A Gather of every row makes the copy, because IREE optimises plainer ones away, and one of a lone row.
    """
    data, maker = site[0], site[0].producer()
    if maker is not None and maker.op_type in _ALWAYS_NEW:
        raise UnfitError("it scatters into a new tensor")
    axis = next((axis for axis, size in enumerate(site.dims(data)) if size != 1), 0)
    copy = site.op("Gather", data, site.counting(site.size(data, axis)), axis=axis)
    return site.op(site.node.op_type, copy, site[1], site[2], **site.attributes())


def _lacking_reduction(site: Site) -> str | None:
    reduction = site.attribute("reduction", "none")
    if reduction in ("max", "min") and (
        site.node.op_type != "ScatterND" or not site.dtype(site[0]).is_signed()
    ):
        return f"IREE has no {site.node.op_type} with the reduction {reduction} for this type"
    return None


def _one_hot(w: NodeWriter) -> Array:
    labels, (depth,), values = w[0], w.integers(1), w[2]
    axis = w.site.attribute("axis", -1) % (len(labels.shape) + 1)
    w.require(depth > 0, "the depth must be above 0")
    w.require(values.count.equals(2), "it takes two values")

    def element(*index: Value) -> Value:
        label = labels[index[:axis] + index[axis + 1 :]]
        label = widened(label) if label.is_float else label.to(INT64)
        is_on = (label < 0).choose(label + depth.to(label.dtype), label).equals(index[axis].to(label.dtype))
        return values[is_on.to(INT64)]

    return w.filled(w.result([*labels.shape[:axis], depth, *labels.shape[axis:]]), element)


def _tensor_scatter(w: NodeWriter) -> Array:
    past, update, starts = w[0], w[1], w.optional(2)
    axis = w.site.attribute("axis", -2) % len(past.shape)
    room, length = past.shape[axis], update.shape[axis]
    is_circular = w.site.attribute("mode", "linear") == "circular"
    w.require_equal(update.shape, [*past.shape[:axis], length, *past.shape[axis + 1 :]], "the update")
    w.require(length <= room, "the update is longer than the cache")
    if starts:
        w.require_equal(starts.shape, past.shape[:1], "the list of places")
        w.require_of_each(
            starts.count,
            lambda at: (starts[at] >= 0) & ((starts[at] <= room - length) | is_circular),
            "a place is out of range",
        )

    def element(*index: Value) -> Value:
        place = (index[axis] - starts[index[0]] % room + room) % room if starts else index[axis]
        source = [*index[:axis], place, *index[axis + 1 :]]
        return w.guarded(place < length, lambda: update[source], past[index])

    return w.filled(w.result(past.shape), element)


ENTRIES = {
    "Gather": Entry(AsView(_gather_view), Iree()),
    "GatherElements": Entry(ByKernel(_looked_up), Iree()),
    **dict.fromkeys(("GatherND", "ReverseSequence"), Entry(Iree())),
    "OneHot": Entry(Iree(unless=by_data(1)), Procedure(_one_hot)),
    **dict.fromkeys(
        ("ScatterElements", "ScatterND"), Entry(Rewrite(_into_a_copy), Iree(), refusal=_lacking_reduction)
    ),
    "TensorScatter": Entry(Procedure(_tensor_scatter)),
}
