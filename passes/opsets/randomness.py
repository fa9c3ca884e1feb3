"""Spells random ops out as arithmetic on a seed, so that they can be compiled and checked like any other."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from passes.folding.editor import Editor, discard
from passes.graph.edges import bodies, constant_of

SEED = "farm.seed"
"""The input that is added: one int64, with a default."""
_MARK = "farm.is_seed"
_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_HAS_RANGE, _HAS_CAST_LIKE = 11, 15
_KEY = 0x5BD7_2E94_C683_A1F9
"""Odd, with irregular digits, as Widynski's generator Squares wants it."""
_STREAM_LENGTH = 1 << 40
_DIGITS = 23
"""Of a uniform number. With a half added it is still a float32, and neither 0 nor 1."""


def spell_out_randomness(model: ir.Model, default_seed: int = 0) -> None:
    """An op keeps its form if it has a seed of its own, stands in a Scan, or needs a newer opset."""
    opset = model.opset_imports.get("", 1)
    found = [each for each in _random_nodes(model.graph, ()) if _can_spell_out(each[0], opset)]
    if not found or model.ir_version < 4:
        return
    editor = Editor(model)
    seed = editor.initializer(editor.names.take(SEED), ir.tensor(np.array(default_seed, np.int64)))
    seed.meta[_MARK] = True
    model.graph.inputs.append(seed)
    for stream, (node, turns) in enumerate(found):
        draw = _Draw(node, editor, seed, stream, turns)
        for old, new in zip(node.outputs, _RULES[node.op_type](draw), strict=False):
            if old.name:
                new.name, new.type, new.shape = old.name, old.type, old.shape
                old.replace_all_uses_with(new, replace_graph_outputs=True)
        discard(node)


def is_seed(value: ir.Value) -> bool:
    return _MARK in value.meta


def _random_nodes(
    graph: ir.Graph, turns: tuple[ir.Value, ...]
) -> Iterator[tuple[ir.Node, Sequence[ir.Value]]]:
    """Each with the counters of the loops around it."""
    for node in graph:
        if node.domain:
            continue
        if node.op_type in _RULES:
            yield node, turns
        for body in bodies(node) if node.op_type in ("If", "Loop") else ():
            yield from _random_nodes(body, (*turns, *body.inputs[:1]))


def _can_spell_out(node: ir.Node, opset: int) -> bool:
    if node.op_type == "Dropout":
        mode = node.inputs[2] if len(node.inputs) > 2 else None
        if mode is None or ((known := constant_of(mode)) is not None and not known.numpy().any()):
            return False
    is_typed = "dtype" in node.attributes or node.op_type in ("Multinomial", "RandomNormal", "RandomUniform")
    return "seed" not in node.attributes and opset >= (_HAS_RANGE if is_typed else _HAS_CAST_LIKE)


class _Draw:
    """Each element is a hash of its place, the seed, the op's `stream` and the loops' `turns`."""

    def __init__(
        self, node: ir.Node, editor: Editor, seed: ir.Value, stream: int, turns: Sequence[ir.Value]
    ) -> None:
        self.node, self._editor = node, editor
        self._start = seed
        for offset in (*turns, stream * _STREAM_LENGTH):
            self._start = self.op("Add", self._squares(self._start, 4)[-1], offset)

    def op(self, op: str, *operands: Any, **attributes: Any) -> ir.Value:
        """A Python float is a float32, and an integer or a list an int64."""
        typed = [np.float32(each) if type(each) is float else each for each in operands]
        return self._editor.add(self.node, op, typed, **attributes)

    def along(self, op: str, value: ir.Value, axis: int, **attributes: int) -> ir.Value:
        if self._editor.opset >= 13:
            return self.op(op, value, [axis], **attributes)
        return self.op(op, value, axes=[axis], **attributes)

    def typed(self, value: ir.Value) -> ir.Value:
        if "dtype" in self.node.attributes or not self.node.inputs:
            return self.op("Cast", value, to=self.node.attributes.get_int("dtype", int(_FLOAT)))
        return self.op("CastLike", value, self.node.inputs[0])

    def noise(self, combine: Callable[..., ir.Value], count: int = 1, shape: Any = None) -> ir.Value:
        """`combine` makes each element of `count` numbers between 0 and 1."""
        op, node = self.op, self.node
        if shape is None:
            shape = op("Shape", node.inputs[0]) if node.inputs else node.attributes["shape"].value
        places = op("Range", 0, op("ReduceProd", op("Concat", shape, [1], axis=0), keepdims=0), 1)
        numbers = []
        for bits in self._squares(op("Add", places, self._start), 3 + count)[3:]:
            steps = op("Cast", op("Mod", op("Div", bits, 1 << 32), 1 << _DIGITS), to=int(_FLOAT))
            numbers.append(op("Mul", op("Add", steps, 0.5), 2.0**-_DIGITS))
        return op(
            "Reshape", combine(*numbers), shape, **({"allowzero": 1} if self._editor.opset >= 14 else {})
        )

    def uniform(self, shape: ir.Value | None = None) -> ir.Value:
        return self.noise(lambda number: number, shape=shape)

    def _squares(self, counter: ir.Value, rounds: int) -> list[ir.Value]:
        """After each round of swapping halves and squaring, in ops that old opsets have for int64."""
        op, found = self.op, list[ir.Value]()
        x = first = op("Mul", counter, _KEY)
        for added in itertools.islice(itertools.cycle((first, op("Add", first, _KEY))), rounds):
            x = op("Add", op("Mul", found[-1], 1 << 32), op("Div", found[-1], 1 << 32)) if found else x
            found.append(op("Add", op("Mul", x, x), added))
        return found


def _uniform(draw: _Draw) -> list[ir.Value]:
    low, high = draw.node.attributes.get_float("low", 0.0), draw.node.attributes.get_float("high", 1.0)
    return [draw.typed(draw.noise(lambda share: draw.op("Add", draw.op("Mul", share, high - low), low)))]


def _normal(draw: _Draw) -> list[ir.Value]:
    op, number = draw.op, draw.node.attributes.get_float

    def box_muller(area: ir.Value, angle: ir.Value) -> ir.Value:
        radius = op("Mul", op("Sqrt", op("Mul", op("Log", area), -2.0)), number("scale", 1.0))
        return op("Add", op("Mul", radius, op("Cos", op("Mul", angle, 2 * math.pi))), number("mean", 0.0))

    return [draw.typed(draw.noise(box_muller, 2))]


def _bernoulli(draw: _Draw) -> list[ir.Value]:
    return [draw.typed(draw.op("Less", draw.uniform(), draw.op("Cast", draw.node.inputs[0], to=int(_FLOAT))))]


def _dropout(draw: _Draw) -> list[ir.Value]:
    op, (x, ratio, is_on) = draw.op, draw.node.inputs
    asked = 0.5 if ratio is None else op("Cast", ratio, to=int(_FLOAT))
    share = op("Mul", op("Cast", is_on, to=int(_FLOAT)), asked)
    is_kept = op("Greater", draw.uniform(), share)
    factor = op("Div", op("Cast", is_kept, to=int(_FLOAT)), op("Sub", 1.0, share))
    return [op("Mul", x, op("CastLike", factor, x)), is_kept]


def _multinomial(draw: _Draw) -> list[ir.Value]:
    """A sample is the number of classes whose running share it has passed."""
    op, number, logits = draw.op, draw.node.attributes.get_int, draw.node.inputs[0]
    shares = draw.along("Unsqueeze", op("CumSum", op("Softmax", op("Cast", logits, to=int(_FLOAT))), 1), 1)
    shape = op("Concat", op("Gather", op("Shape", logits), [0]), [number("sample_size", 1), 1], axis=0)
    points = op("Mul", draw.uniform(shape), op("Gather", shares, [-1], axis=2))
    passed = op("Cast", op("Less", shares, points), to=int(_INT64))
    return [
        op("Cast", draw.along("ReduceSum", passed, 2, keepdims=0), to=number("dtype", int(ir.DataType.INT32)))
    ]


_RULES: dict[str, Callable[[_Draw], list[ir.Value]]] = {
    "Bernoulli": _bernoulli,
    "Dropout": _dropout,
    "Multinomial": _multinomial,
    **dict.fromkeys(("RandomNormal", "RandomNormalLike"), _normal),
    **dict.fromkeys(("RandomUniform", "RandomUniformLike"), _uniform),
}
