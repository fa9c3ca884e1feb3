"""Sizes and lengths that make a valid call of a decoder whose cache GroupQueryAttention keeps."""

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from passes.graph.edges import constant_of
from passes.ops import Trait, ops_with
from passes.ops.attention.caches import DecoderCall, decoder_call
from passes.shapes import Expr, ShapeAnalysis
from workers.check.compare import Array
from workers.check.reading.sizes import Sizes

_CALLS = (
    (2, 7, 0, 7),  # A first prompt,
    (1, 1, 0, 1),
    (1, 70, 0, 70),
    (2, 5, 9, 5),  # and one into a buffer.
    (3, 1, 6, 7),  # One new token for each row,
    (1, 1, 300, 301),
    (3, 1, 40, 21),  # and into a buffer.
    (1, 37, 150, 187),  # A later turn,
    (1, 4, 40, 23),  # and into a buffer.
)
"""The batch, the new tokens, the length of the past cache, and the total length."""
_LONGEST_WINDOW = 1 << 13
_KEEPING = ops_with(Trait.KEEPS_ORDER) - ops_with(Trait.FILLS)


class DecoderCalls:
    def __init__(self, graph: ir.Graph, shapes: ShapeAnalysis) -> None:
        found = {node: decoder_call(shapes.view(node)) for node in graph.all_nodes()}
        self._turns = {node: turn for node, turn in found.items() if turn}
        self._random = np.random.default_rng(0)

    def __bool__(self) -> bool:
        return bool(self._turns)

    def kinds(self, usual: Sizes) -> Iterator[Sizes]:
        """Each kind of call, and the calls in which a sliding window begins to hide tokens."""
        windows = {
            turn: node.attributes.get_int("local_window_size", -1) for node, turn in self._turns.items()
        }
        for turn, window in windows.items():
            edges = [(1, 1, window, window + 1), (1, 5, window - 1, window + 4)]
            edges += _slides(window) if turn.window else []
            for call in (*_CALLS, *(edges if 0 < window <= _LONGEST_WINDOW else ())):
                sizes = dict(usual)
                for dim, size in zip((turn.batch, turn.new, turn.past, turn.total), call, strict=True):
                    _ = dim is not None and _solve(dim, size, sizes)
                yield sizes

    def set_lengths(self, inputs: dict[str, Array], sizes: Sizes, *, padded: bool) -> None:
        """Changes the inputs that the lengths come from. If `padded`, the rows of a batch have unequal ones."""
        for node, turn in self._turns.items():
            if not _is_known(turn, sizes):
                continue
            batch, new, past = (each.evaluate(sizes) for each in (turn.batch, turn.new, turn.past))
            total = self._total(batch, new, past) if turn.total is None else turn.total.evaluate(sizes)
            if turn.total is None:
                _set(node.inputs[6], np.array([total]), inputs)
            least = 1 if total == new and turn.window is None else new
            lengths = np.full(batch, total)
            if padded and least < total:
                lengths[batch > 1 :] = self._random.integers(least, total, max(batch - 1, min(batch, 1)))
            _set(node.inputs[5], lengths - 1, inputs)

    def _total(self, batch: int, new: int, past: int) -> int:
        choices = [new] if new > 1 and batch > 1 else [new, past + new, past + new, max(past - 1, new)]
        return int(self._random.choice(choices))


def _slides(window: int) -> list[tuple[int, int, int, int]]:
    """Calls that fill a sliding cache, that make it drop tokens, and that come after it has."""
    room = window + 3
    steps = [(1, 1, room, room), (1, 1, room, room + 1), (3, 1, room, 2 * room + 3)]
    return [*steps, (1, room + 6, room, room + 6), (1, 2, room, room + 3), (1, 9, room, room + 10)]


def _is_known(turn: DecoderCall, sizes: Sizes) -> bool:
    dims = (turn.batch, turn.new, turn.past, turn.total or turn.new)
    return all(symbol.name in sizes for dim in dims for symbol in dim.symbols())


def _solve(dim: Expr, wanted: int, sizes: dict[str, int]) -> bool:
    """Changes one symbol so that `dim` is as wanted, if that can be done."""
    if not all(symbol.name in sizes for symbol in dim.symbols()):
        return False
    gap = wanted - dim.evaluate(sizes)
    for symbol in dim.symbols():
        for size in (sizes[symbol.name] + gap, sizes[symbol.name] - gap):
            if size >= 0 and dim.evaluate({**sizes, symbol.name: size}) == wanted:
                sizes[symbol.name] = size
                return True
    return not gap


def _set(value: ir.Value | None, numbers: Array, inputs: dict[str, Array]) -> None:
    """Goes back from a value to the input that it is a copy of, or that it counts the ones of."""
    is_count = False
    while value is not None and (node := value.producer()) is not None:
        other = constant_of(node.inputs[1]) if node.inputs[1:] and node.inputs[1] is not None else None
        if node.op_type in ("Add", "Sub") and other is not None and other.size == 1:
            numbers = numbers + (1 if node.op_type == "Sub" else -1) * int(other.numpy().item())
        elif node.op_type == "ReduceSum" and not is_count:
            is_count = True
        elif node.op_type not in _KEEPING:
            return
        value = node.inputs[0]
    if value is None or (given := inputs.get(value.name or "")) is None:
        return
    if is_count and given.ndim > 1:
        numbers = np.arange(given.shape[-1]) < numbers[:, None]
    if numbers.size == math.prod(given.shape):
        inputs[value.name or ""] = numbers.astype(given.dtype).reshape(given.shape)
