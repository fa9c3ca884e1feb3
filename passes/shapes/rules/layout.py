"""Ops that rearrange, join and split tensors."""

import numpy as np

from passes.shapes.broadcasting import agree
from passes.shapes.call import Call, MisfitError, Rule, UndecidedError, describe
from passes.shapes.rules.contents import flat, grid, known_grid, small_shape
from passes.symbolic.expr import ONE, Expr, product, total
from passes.symbolic.info import Result, is_positive_unless_empty


def _means_itself(call: Call, entry: Expr, has_wildcard: bool) -> bool:
    """Whether a computed entry of a Reshape's target can be -1 or 0 only when some tensor is empty."""
    if is_positive_unless_empty(entry) or entry in call.input(1).sizes:
        return True
    if not (has_wildcard or call.nonnegative(entry)):
        return False
    count = product(call.input(0).shape or ())
    return bool(call.attr("allowzero", 0)) or count // entry * entry == count


def _reshape(call: Call) -> Result:
    data, target = call.input(0), call.exprs(1)
    wildcards = [axis for axis, entry in enumerate(target) if entry is not None and entry.constant == -1]
    if len(wildcards) > 1:
        raise MisfitError("its target has more than one -1")
    shape: list[Expr | None] = []
    for axis, entry in enumerate(target):
        if entry is None or axis in wildcards:
            entry = None
        elif entry.constant == 0 and not call.attr("allowzero", 0):
            entry = None if data.shape is None else call.shape(min_rank=axis + 1)[axis]
        elif entry.constant is None and not _means_itself(call, entry, bool(wildcards)):
            entry = None
        shape.append(entry)
    if data.shape is not None:
        count, known = product(data.shape), product(dim for dim in shape if dim is not None)
        open_axes = [axis for axis, dim in enumerate(shape) if dim is None]
        if count.constant is not None and known.constant is not None:
            left = (
                count.constant % known.constant
                if open_axes and known.constant
                else count.constant - known.constant
            )
            if left:
                wanted = ", ".join("?" if entry is None else str(entry) for entry in target)
                raise MisfitError(f"{count} elements cannot take the shape [{wanted}]")
        if len(open_axes) == 1 and known.constant != 0:
            shape[open_axes[0]] = count // known
    return Result(data.dtype, shape, data.elements)


def _flatten(call: Call) -> Result:
    data, axis = call.input(0), call.attr("axis", 1)
    if data.shape is None:
        return Result(data.dtype, [None, None])
    return Result(data.dtype, [product(data.shape[:axis]), product(data.shape[axis:])], data.elements)


def _squeeze(call: Call) -> Result:
    shape, axes = call.shape(), call.numbers(1, "axes")
    if axes is None:
        return Result(call.dtype(), [None] * (len(shape) - len(call.exprs(1))))
    if axes:
        dropped = {call.axis(axis, len(shape)) for axis in axes}
        for axis in dropped:
            agree([shape[axis], ONE])
    else:
        dropped = {axis for axis, dim in enumerate(shape) if dim == ONE}
        for dim in shape:
            if dim != ONE and not dim.is_known_not_one():
                raise UndecidedError(f"{describe(call.node)} has no axes, and {dim} may be 1")
    kept = [dim for axis, dim in enumerate(shape) if axis not in dropped]
    return Result(call.dtype(), kept, call.input(0).elements)


def _unsqueeze(call: Call) -> Result:
    shape, axes = list(call.shape()), call.numbers(1, "axes")
    if axes is None:
        return Result(call.dtype(), [None] * (len(shape) + len(call.exprs(1))))
    for axis in sorted(call.axis(axis, len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, ONE)
    return Result(call.dtype(), shape, call.input(0).elements)


def _transpose(call: Call) -> Result:
    order = call.attr("perm")
    if order is not None and call.input(0).shape is None:
        return Result(call.dtype(), [None] * len(order))
    shape = call.shape()
    order = range(len(shape))[::-1] if order is None else order
    if sorted(order) != list(range(len(shape))):
        raise MisfitError(f"{list(order)} is no permutation of {len(shape)} dims")
    cells = known_grid(call.input(0))
    elements = None if cells is None else flat(cells.transpose(order))
    return Result(call.dtype(), [shape[axis] for axis in order], elements)


def _concat(call: Call) -> Result:
    infos = [call.input(index) for index in range(len(call.inputs))]
    shapes = [info.shape for info in infos if info.shape is not None] or [call.shape()]
    if len({len(shape) for shape in shapes}) > 1:
        raise MisfitError("its operands must have the same rank")
    axis = call.axis(call.required("axis"), len(shapes[0]))
    # onnxruntime does not look at the other dims of an empty operand.
    filled = [shape for shape in shapes if shape[axis].constant != 0] or shapes[:1]
    length = total(shape[axis] for shape in shapes) if len(shapes) == len(infos) else None
    shape = [length if i == axis else agree(dims) for i, dims in enumerate(zip(*filled, strict=True))]
    if small_shape(shape) is None or all(info.elements is None for info in infos):
        return Result(call.dtype(), shape)
    parts = [cells for info in infos if (cells := grid(info)) is not None and cells.size]
    return Result(call.dtype(), shape, flat(np.concatenate(parts, axis)) if parts else [])


def _split(call: Call) -> list[Result]:
    shape, count = call.shape(), len(call.node.outputs)
    axis = call.axis(call.attr("axis", 0), len(shape))
    if sizes := call.sizes(1) if call.has(1) else [Expr.of(size) for size in call.attr("split", ())]:
        if len(sizes) != count:
            raise MisfitError(f"it has {len(sizes)} sizes for {count} outputs")
        agree([shape[axis], total(sizes)])
    elif "num_outputs" in call.attributes:
        chunk = (shape[axis] + count - 1) // count
        sizes = [chunk] * (count - 1) + [shape[axis] - chunk * (count - 1)]
    else:
        sizes = [shape[axis] // count] * count
        agree([shape[axis], total(sizes)])
    results = [Result(call.dtype(), [*shape[:axis], size, *shape[axis + 1 :]]) for size in sizes]
    cells, lengths = known_grid(call.input(0)), [size.constant for size in sizes if size.constant is not None]
    if cells is None or len(lengths) < count:
        return results
    parts = np.split(cells, np.cumsum(lengths)[:-1], axis)
    return [result._replace(elements=flat(part)) for result, part in zip(results, parts, strict=True)]


def _pad(call: Call) -> Result:
    shape: list[Expr | None] = list(call.shape())
    axes = call.numbers(3) if call.has(3) else list(range(len(shape)))
    if axes is None or ("pads" not in call.attributes and call.input(1).static_shape() is None):
        return Result(call.dtype(), [None] * len(shape))
    pads = call.exprs(1, "pads")
    if len(pads) != 2 * len(axes):
        raise MisfitError(f"it has {len(pads)} pads for {len(axes)} axes")
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        dim = shape[call.axis(axis, len(shape))]
        shape[axis] = None if dim is None or before is None or after is None else dim + before + after
    return Result(call.dtype(), shape)


def _depth_to_space(call: Call) -> Result:
    (batch, depth, *space), block = call.shape(min_rank=4), call.required("blocksize")
    return Result(call.dtype(), [batch, depth // block**2, *(dim * block for dim in space)])


def _space_to_depth(call: Call) -> Result:
    (batch, depth, *space), block = call.shape(min_rank=4), call.required("blocksize")
    return Result(call.dtype(), [batch, depth * block**2, *(dim // block for dim in space)])


RULES: dict[str, Rule] = {
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Concat": _concat,
    "Split": _split,
    "Pad": _pad,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
}
