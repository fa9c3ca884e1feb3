"""Random graphs of the kind that exporters write: tensors reshaped by arithmetic on their own shapes."""

import numpy as np
import onnx_ir as ir

from tests.passes.shapes.oracle import parse, random_feeds, session, to_proto

FAR = 2**63 - 1


class RandomGraph:
    """Grows one step at a time, and keeps a step only if onnxruntime can run it at the first sizes."""

    def __init__(self, rng, sizes, opset):
        self.rng, self.sizes, self.opset = rng, sizes, opset
        self.lines = []
        self.ranks = {"x": 3, "y": 2}

    def grow(self, steps):
        for _ in range(steps):
            kept = len(self.lines)
            source = self.rng.choice(list(self.ranks)[-3:])
            name = self.rng.choice(STEPS)(self, source, self.ranks[source])
            model = self.model([name])
            try:
                [result] = session(to_proto(model)).run(None, random_feeds(model, self.sizes))
            except Exception:
                result = np.zeros(0)
            if 0 < result.size < 3000 and 0 < result.ndim < 5:
                self.ranks[name] = result.ndim
            else:
                del self.lines[kept:]
        return self

    def model(self, outputs=None):
        outputs = outputs or list(self.ranks)[2:] or ["x"]
        header = (
            f"g (float[a, b, c] x, float[b, d] y) => ({', '.join(f'float[] {name}' for name in outputs)})"
        )
        model = parse(header + " {\n" + "\n".join(self.lines) + "\n}", self.opset)
        for value in model.graph.outputs:
            if value.name in self.ranks and value.producer():
                value.shape = ir.Shape([None] * self.ranks[value.name])
        return model

    def op(self, op, *inputs):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {op} ({', '.join(inputs)})")
        return name

    def ints(self, *numbers):
        return self.op(f"Constant <value = int64[{len(numbers)}] {{{', '.join(map(str, numbers))}}}>")

    def floats(self, *numbers):
        return self.op(f"Constant <value = float[{len(numbers)}] {{{', '.join(map(str, numbers))}}}>")

    def dim(self, name, axis):
        return self.op("Gather", self.op("Shape", name), self.ints(axis))

    def size(self, depth=2):
        """An int64 tensor of one element."""
        rng, draw = self.rng, self.rng.random()
        if draw < 0.25:
            return self.ints(rng.randint(-2, 4))
        if depth == 0 or draw < 0.5:
            name = rng.choice(list(self.ranks))
            return self.dim(name, rng.randrange(self.ranks[name]))
        left = self.size(depth - 1)
        if draw < 0.58:
            test = self.op(rng.choice(["Equal", "Less", "Greater"]), left, self.size(depth - 1))
            return self.op("Where", test, self.size(0), left)
        if draw < 0.66:
            factor = self.floats(rng.choice([0.5, 1.5, 3.0, 1 / 3, 0.7]))
            scaled = self.op(rng.choice(["Mul", "Div", "Add"]), self.op("Cast <to = 1>", left), factor)
            return self.op("Cast <to = 7>", self.op(rng.choice(["Floor", "Ceil", "Identity"]), scaled))
        if draw < 0.78:
            return self.op(
                rng.choice(["Div", "Mod", "Mod <fmod = 1>"]), left, self.ints(rng.choice([2, 3, -2]))
            )
        return self.op(rng.choice(["Add", "Sub", "Mul", "Min", "Max"]), left, self.size(depth - 1))

    def vector(self, parts):
        return self.op("Concat <axis = 0>", *parts)


def _slice(g, x, rank):
    start, end = (g.ints(g.rng.choice([FAR, -FAR])) if g.rng.random() < 0.25 else g.size() for _ in range(2))
    return g.op(
        "Slice", x, start, end, g.ints(g.rng.randrange(rank)), g.ints(g.rng.choice([1, 1, 2, -1, -2]))
    )


def _reshape(g, x, rank):
    parts = [g.dim(x, axis) for axis in range(rank)]
    if g.rng.random() < 0.5:
        g.rng.shuffle(parts)
    if rank > 1 and g.rng.random() < 0.5:
        parts[:2] = [g.op("Mul", *parts[:2])]
    parts[g.rng.randrange(len(parts))] = g.rng.choice([g.ints(-1), g.ints(0), g.size(), parts[0]])
    return g.op("Reshape", x, g.vector(parts + [g.ints(g.rng.choice([1, 2, -1]))] * g.rng.randint(0, 1)))


def _window(g, x, rank):
    pick = g.rng.randint
    padding = g.rng.choice(
        [f"pads = [{pick(0, 1)}, {pick(0, 1)}]"] * 3 + ['auto_pad = "SAME_UPPER"', 'auto_pad = "VALID"']
    )
    settings = f"strides = [{pick(1, 3)}], {padding}"
    op = g.rng.choice(["MaxPool", "AveragePool", "Conv", "ConvTranspose"])
    # For a dilated pool with SAME padding, onnxruntime's kernel contradicts its own shape inference.
    if "Conv" in op or (op == "MaxPool" and "SAME" not in padding):
        settings += f", dilations = [{pick(1, 2)}]"
    if "Pool" in op:
        return g.op(f"{op} <{settings}, kernel_shape = [{pick(2, 3)}], ceil_mode = {pick(0, 1)}>", x)
    channels = g.dim(x, 1)
    weights = g.op("ConstantOfShape", g.vector([channels, channels, g.ints(pick(1, 3))]))
    return g.op(f"{op} <{settings}>", x, weights)


def _range(g, x, rank):
    ends = [g.op("Squeeze", part) for part in (g.size(), g.size(), g.ints(g.rng.choice([1, 2, -1])))]
    return g.op("Cast <to = 1>", g.op("Range", *ends))


def _resize(g, x, rank):
    scales = g.floats(*[1.0] * (rank - 1), g.rng.choice([0.5, 2.0, 1 / 3, 0.6, 0.7, 1.5]))
    return g.op("Resize", x, "" if g.opset > 12 else g.op("Constant <value = float[0] {}>"), scales)


STEPS = [
    _slice,
    _slice,
    _reshape,
    _reshape,
    _window,
    _window,
    _range,
    _resize,
    lambda g, x, rank: g.op("Add", x, g.rng.choice(list(g.ranks))),
    lambda g, x, rank: g.op("MatMul", x, g.rng.choice(list(g.ranks))),
    lambda g, x, rank: g.op(f"Concat <axis = {g.rng.randrange(rank)}>", x, g.rng.choice(list(g.ranks))),
    lambda g, x, rank: g.op("Expand", x, g.vector([g.size(1) for _ in range(g.rng.randint(1, 3))])),
    lambda g, x, rank: g.op("Tile", x, g.vector([g.size(1) for _ in range(rank)])),
    lambda g, x, rank: g.op("Pad", x, g.vector([g.size(1) for _ in range(2 * rank)])),
    lambda g, x, rank: g.op("Transpose", x),
    lambda g, x, rank: g.op(f"Flatten <axis = {g.rng.randint(-rank, rank)}>", x),
    lambda g, x, rank: g.op("Cast <to = 1>", g.op("NonZero", g.op("Relu", x))),
]
