"""Fourier transforms, and their windows."""

from passes.ops.record.needs import Needs, at_most, fits, single
from passes.ops.record.op import BY_ONNX, NOT_COMPILED, Op, nothing
from passes.ops.record.view import NodeView
from passes.symbolic.bounds import LARGEST_DIM
from passes.symbolic.info import DT, Output


def _dft_shape(view: NodeView) -> Output:
    *signal, _ = shape = view.shape(min_rank=2)
    axes = view.constants(2) if view.has(2) else [view.attribute("axis", 1 if view.opset < 20 else -2)]
    is_inverse, is_onesided = view.attribute("inverse"), view.attribute("onesided")
    parts = 1 if is_inverse and is_onesided else 2
    if axes is None:
        return Output(view.dtype(), [*(None if view.has(1) or is_onesided else dim for dim in signal), parts])
    axis = view.axis(axes[0], len(shape))
    length = view.exprs(1)[0] if view.has(1) else (signal[axis] - 1) * 2 if parts == 1 else signal[axis]
    if length is not None and is_onesided and not is_inverse:
        length = length // 2 + 1
    return Output(view.dtype(), [*signal[:axis], length, *signal[axis + 1 :], parts])


def _stft_shape(view: NodeView) -> Output:
    batch, length = view.shape(min_rank=2)[:2]
    step = view.exprs(1)[0]
    frame = view.exprs(3)[0] if view.has(3) else None
    if frame is None and view.has(2):
        frame = view.shape(2, min_rank=1)[0]
    if frame is None:
        return Output(view.dtype(), [batch, None, None, 2])
    frames = None if step is None or step.constant == 0 else (length - frame) // step + 1
    return Output(
        view.dtype(), [batch, frames, frame // 2 + 1 if view.attribute("onesided", 1) else frame, 2]
    )


def _stft_needs(view: NodeView) -> Needs:
    """A signal that holds a frame."""
    yield from single(view[1], "the step")
    yield from single(view[3], "the length of a frame")
    for length in view.integers(3) or view[2]:
        yield from fits(view[2], [length])
        yield from at_most(1, length, "a frame must not be empty")
        yield from at_most(length, view[0][1], "the signal is shorter than a frame")


def _window_shape(view: NodeView) -> Output:
    return Output(DT(view.attribute("output_datatype", 1)), view.sizes(0))


def _window_needs(view: NodeView) -> Needs:
    """A length that a dim can have."""
    if view.integers(0) is None:
        yield from at_most(view.element(0), LARGEST_DIM, "the window is too long")


RECORDS = (
    Op("DFT", _dft_shape, nothing, deciding=(1, 2)),
    Op("STFT", _stft_shape, _stft_needs, deciding=(1, 3)),
    Op("BlackmanWindow HammingWindow HannWindow", _window_shape, _window_needs, deciding=(0,)),
    Op("MelWeightMatrix", BY_ONNX, NOT_COMPILED, deciding=(0, 1, 2, 3, 4)),
)
