"""Ops that move or make elements without computing with them.

Where the data supply a size, a pad, a step or an axis, the op's code tests that operand as it reads it.
"""

from collections.abc import Sequence

from passes.ops.needs import (
    Needs,
    any_of,
    at_most,
    broadcast,
    equal,
    excess,
    fits,
    multiple,
    single,
    usually_zero,
)
from passes.ops.record import Op, Operands, Shape, alike, nothing
from passes.symbolic.bounds import LARGEST_DIM
from passes.symbolic.expr import product, total


def _reshape(given: Operands) -> Needs:
    if (target := given.integers(1)) is None:
        return
    count, result = product(given[0]), given.result()
    beside = [dim for size, dim in zip(target, result, strict=True) if not size.is_constant(-1)]
    if not any(symbol.source is given.node.outputs[0] for dim in result for symbol in dim.symbols()):
        if len(beside) < len(result):
            yield from at_most(1, any_of(beside), "a -1 beside a 0 could be any size")
        yield from equal(count, product(result))
        return
    # A computed entry may be 0 or -1, which compiled code would take at face value.
    stated = [dim if size.is_constant(0) else size for size, dim in zip(target, result, strict=True)]
    stated = [size for size in stated if not size.is_constant(-1)]
    yield from usually_zero(total(excess(1, size) for size in stated), "a computed size is 0 or -1")
    rest = count % product(stated) if len(stated) < len(target) else count - product(stated)
    yield from usually_zero(excess(rest, 0) + excess(0, rest), "the number of elements would change")


def _squeeze(given: Operands) -> Needs:
    for axis in given.numbers(1) or given.attribute("axes", ()):
        yield from equal(given[0][axis], 1)


def joined(parts: Sequence[Shape], axis: int) -> Needs:
    axis %= len(parts[0])
    for shape in dict.fromkeys(parts[1:]):
        yield from fits(parts[0], (*shape[:axis], None, *shape[axis + 1 :]))


def _split(given: Operands) -> Needs:
    axis, parts = given.attribute("axis"), range(len(given.node.outputs))
    if given.integers(1) is not None:
        yield from equal(given[0][axis], total(given.result(part)[axis] for part in parts))
    if count := given.attribute("num_outputs"):
        length = given[0][axis]
        yield from at_most(any_of([length]) * count, length, "the axis is too short for so many parts")


def _expand(given: Operands) -> Needs:
    yield from broadcast(given[0], given.result())
    for asked, size in zip(reversed(given.integers(1) or ()), reversed(given.result()), strict=False):
        yield from equal((asked - 1) * (asked - size), 0, f"{asked} must be 1 or {size}")


def _pad(given: Operands) -> Needs:
    data, pads, mode = given[0], given.integers(1), given.attribute("mode", "constant")
    axes = given.numbers(3) if given.has(3) else range(len(data))
    if not product(given[2]).is_constant(0):
        yield from single(given[2], "the value to pad with")
    if mode == "constant" or not pads or axes is None:
        return
    is_filled = any_of(given.result())
    for axis, *ends in zip(axes, pads, pads[len(axes) :], strict=False):
        kept = data[axis] + total(end for end in ends if (end.constant or 0) < 0)
        yield from at_most(is_filled, kept, "nothing is left to pad with")
        for end in ends if mode == "reflect" else ():
            yield from at_most(is_filled * (end + 1), kept, "a pad must be shorter than its dim")


def _blocks(given: Operands) -> Needs:
    block = given.attribute("blocksize")
    if given.node.op_type == "DepthToSpace":
        yield from multiple(given[0][1], block**2, "the number of channels")
    else:
        for dim in given[0][2:]:
            yield from multiple(dim, block, "each side of the image")


def _range(given: Operands) -> Needs:
    for shape in given:
        yield from single(shape, "each operand")


def _window(given: Operands) -> Needs:
    if given.integers(0) is None:
        yield from at_most(given.element(0), LARGEST_DIM, "the window is too long")


STANDARD = {
    **alike(
        "CenterCropPad Constant ConstantOfShape EyeLike Flatten Shape Size Slice Tile Transpose Unsqueeze",
        Op(nothing),
    ),
    **alike("BlackmanWindow HammingWindow HannWindow", Op(_window)),
    **alike("DepthToSpace SpaceToDepth", Op(_blocks)),
    "Concat": Op(lambda given: joined(list(given), given.attribute("axis"))),
    "Expand": Op(_expand),
    "Pad": Op(_pad),
    "Range": Op(_range),
    "Reshape": Op(_reshape),
    "Split": Op(_split),
    "Squeeze": Op(_squeeze),
    "Trilu": Op(lambda given: single(given[1], "k")),
}
