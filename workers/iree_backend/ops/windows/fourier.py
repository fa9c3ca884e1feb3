"""DFT and STFT, by Stockham's fast transform with one pass for each prime factor of the length."""

import math
from collections.abc import Callable

from workers.iree_backend.mlir import functions
from workers.iree_backend.mlir.arrays import Array
from workers.iree_backend.mlir.sizes import Index
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.ops.windows.spectra import stft_as_convolution
from workers.iree_backend.ways.axes import around, by_axis, read_axes
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.generated import Iree
from workers.iree_backend.ways.procedures import NodeWriter, Procedure, widened, working_type
from workers.iree_backend.ways.rewrites import Composite

Complex = tuple[Value, Value]
Read = Callable[[Value, Value], Complex]
"""Takes a row and a place in it."""
Write = Callable[[Value, Value, Complex], None]
_MOST_BATCHES = 256
"""Rows are shared out among this many, each of which needs scratch memory for one row."""


def _dft(w: NodeWriter) -> Array:
    x, site = w[0], w.site
    *signal, parts = x.shape
    w.require((parts >= 1) & (parts <= 2), "the last dim must be 1 or 2")
    stated = site.attribute("axis", 1 if site.opset < 20 else -2) % len(x.shape)
    (axis,) = read_axes(w, 2, len(x.shape)) if w.optional(2) else [w.number(stated)]
    w.require(axis < len(signal), "the last dim is no signal")
    before, given, after = around(w, signal, axis)
    is_inverse, is_onesided = site.attribute("inverse"), site.attribute("onesided")
    is_to_real = is_inverse and is_onesided
    if is_to_real:
        w.require(parts.equals(2), "a one-sided spectrum is complex")
    length = w.integers(1)[0] if w.optional(1) else (given - 1) * 2 if is_to_real else given
    w.require(length > 0, "the length must be above 0")
    kept = length / 2 + 1 if is_onesided and not is_inverse else length
    y = w.result([*by_axis(w, [axis], [kept], signal), 1 if is_to_real else 2])

    def read(row: Value, place: Value) -> Complex:
        """A signal is filled up with zeros, and the missing half of a spectrum mirrors the other."""
        is_mirrored = (place * 2 > length) & bool(is_to_real)
        source = is_mirrored.choose(length - place, place)
        real, imaginary = _element(w, x, (row / after * given + source) * after + row % after, source < given)
        return real, is_mirrored.choose(-imaginary, imaginary)

    def write(row: Value, place: Value, value: Complex) -> None:
        first = ((row / after * kept + place) * after + row % after) * y.shape[-1]
        for at, part in enumerate(value[: 1 if is_to_real else 2]):
            y[first + at] = part / length.to(part.dtype) if is_inverse else part

    _transform(w, before * after, length, kept, read, write, is_inverse=is_inverse)
    return y


def _stft(w: NodeWriter) -> Array:
    x, window, (step,) = w[0], w.optional(2), w.integers(1)
    if window is None and not w.optional(3):
        raise NotImplementedError("STFT needs a window or a frame length")
    batch, samples, parts = [*x.shape, w.number(1)][:3]
    length = w.integers(3)[0] if w.optional(3) else w[2].shape[0]
    w.require((parts >= 1) & (parts <= 2), "the last dim must be 1 or 2")
    w.require(
        (step > 0) & (length > 0) & (length <= samples), "the step or the frame does not fit the signal"
    )
    if window:
        w.require_equal(window.shape, [length], "the window")
    frames = (samples - length) / step.maximum(1) + 1
    y = w.result([batch, frames, length / 2 + 1 if w.site.attribute("onesided", 1) else length, 2])

    def read(row: Value, place: Value) -> Complex:
        real, imaginary = _element(w, x, row / frames * samples + row % frames * step + place, place >= 0)
        weight = widened(window[place]) if window else real.like(1)
        return real * weight, imaginary * weight

    def write(row: Value, place: Value, value: Complex) -> None:
        for at, part in enumerate(value):
            y[(row * y.shape[2] + place) * 2 + at] = part

    _transform(w, batch * frames, length, y.shape[2], read, write, is_inverse=False)
    return y


def _element(w: NodeWriter, x: Array, place: Value, is_there: Value) -> Complex:
    zero = w.block.constant(0, working_type(x.dtype))
    parts = w.number(1) if w.site.node.op_type == "STFT" and len(x.shape) == 2 else x.shape[-1]
    return (
        w.guarded(is_there, lambda: x[place * parts], zero),
        w.guarded(is_there & parts.equals(2), lambda: x[place * parts + 1], zero),
    )


def _roots(w: NodeWriter, length: Value, *, is_inverse: bool) -> Array:
    """Of unity. Whole quarter turns are exact, so a real signal's first and middle bins are exactly real."""
    roots = w.scratch(working_type(w[0].dtype), length, 2)
    with w.kernel(length, 32) as place:
        quarter = (place * 8 + length) / (length * 2)
        rest = (place * 4 - quarter * length).to(roots.dtype) / length.to(roots.dtype)
        sine, cosine = functions.within_an_eighth(rest * (math.pi / 2))
        is_even, sign = (quarter & 1).equals(0), (quarter & 2).equals(0).choose(sine.like(1), -1)
        roots[place, 0] = is_even.choose(cosine, -sine) * sign
        roots[place, 1] = is_even.choose(sine, cosine) * (sign if is_inverse else -sign)
    return roots


def _transform(
    w: NodeWriter, rows: Value, length: Value, kept: Value, read: Read, write: Write, *, is_inverse: bool
) -> None:
    """Between passes, a row holds `length / done` interleaved transforms of length `done`."""
    roots, batches = _roots(w, length, is_inverse=is_inverse), rows.minimum(_MOST_BATCHES)
    memory, share = w.scratch(roots.dtype, batches, 2, length, 2), rows / _MOST_BATCHES + 1
    with w.kernel(batches, share * length * 32) as batch:
        side = w.variable(0)

        def load(place: Value) -> Complex:
            return memory[batch, side.get(), place, 0], memory[batch, side.get(), place, 1]

        def store(place: Value, value: Complex) -> None:
            for at, part in enumerate(value):
                memory[batch, 1 - side.get(), place, at] = part

        def turned(place: Value, root: Index) -> Complex:
            (a, b), c, d = load(place), roots[root, 0], roots[root, 1]
            return a * c - b * d, a * d + b * c

        def halve(done: Value, width: Value) -> None:
            with w.loop(done) as bin_, w.loop(width) as lane:
                even, odd = load(bin_ * 2 * width + lane), turned((bin_ * 2 + 1) * width + lane, bin_ * width)
                store(bin_ * width + lane, (even[0] + odd[0], even[1] + odd[1]))
                store((bin_ + done) * width + lane, (even[0] - odd[0], even[1] - odd[1]))

        def divide(done: Value, width: Value, radix: Value) -> None:
            with w.loop(radix) as copy, w.loop(done) as bin_, w.loop(width) as lane:
                stride, first = (copy * done + bin_) * width, bin_ * radix * width + lane
                sums, root = [w.variable(part) for part in load(first)], w.variable(stride)
                with w.loop(radix, start=1) as term:
                    for total, part in zip(sums, turned(first + term * width, root.get()), strict=True):
                        total.add(part)
                    further = root.get() + stride
                    root.set((further < length).choose(further, further - length))
                store(stride + lane, (sums[0].get(), sums[1].get()))

        with w.loop(((batch + 1) * share).minimum(rows), start=batch * share) as row:
            with w.loop(length) as place:
                store(place, read(row, place))
            side.set(1 - side.get())
            done, left, radix = w.variable(1), w.variable(length), w.variable(2)
            with w.as_long_as(lambda: left.get() > 1):
                with w.as_long_as(lambda: left.get() % radix.get() > 0):
                    radix.set((radix.get() * radix.get() > left.get()).choose(left.get(), radix.get() + 1))
                left.set(left.get() / radix.get())
                with w.when(radix.get().equals(2)):
                    halve(done.get(), left.get())
                with w.when(radix.get() > 2):
                    divide(done.get(), left.get(), radix.get())
                done.set(done.get() * radix.get())
                side.set(1 - side.get())
            with w.loop(kept) as place:
                write(row, place, load(place))


ENTRIES = {
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), Entry(Iree())),
    "DFT": Entry(Procedure(_dft)),
    "STFT": Entry(Composite(stft_as_convolution), Procedure(_stft)),
}
