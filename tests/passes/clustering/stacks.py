"""Tiny transformers, with the irregularities of real exports."""

import numpy as np
import onnx
import onnx_ir as ir

WIDTH = 4


class Stack:
    def __init__(self, seed=0):
        self.inputs, self.outputs, self._lines, self._weights = [], [], [], {}
        self._rng = np.random.default_rng(seed)

    def op(self, op, *operands):
        self._lines.append(f"v{len(self._lines)} = {op}({', '.join(operands)})")
        return f"v{len(self._lines) - 1}"

    def input(self, name, dims=f"T,{WIDTH}"):
        self.inputs.append(f"float[{dims}] {name}")
        return name

    def constant(self, array):
        self._weights[f"w{len(self._weights)}"] = np.asarray(array)
        return f"w{len(self._weights) - 1}"

    def weight(self, *dims):
        return self.constant(self._rng.standard_normal(dims, np.float32) / 2)

    def linear(self, x, rows=WIDTH, columns=WIDTH):
        product = self.op("MatMul", x, self.op("Transpose", self.weight(columns, rows)))
        return self.op("Add", product, self.weight(columns))

    def norm(self, x, epsilon=1e-5):
        variance = self.op("ReduceMean", self.op("Mul", x, x), self.constant([-1]))
        scale = self.op("Sqrt", self.op("Add", variance, self.constant(np.float32(epsilon))))
        return self.op("Mul", self.op("Div", x, scale), self.weight(WIDTH))

    def attention(self, x, memory, mask, past=None):
        q, k, v = self.linear(x), self.linear(memory), self.linear(memory)
        if past is not None:
            k = self.op("Concat<axis = 0>", past, k)
            self.outputs.append(self.op("Neg", self.op("Transpose", k)))
            v = self.op("Concat<axis = 0>", past, v)
        scores = self.op("MatMul", q, self.op("Transpose", k))
        scores = scores if mask is None else self.op("Add", scores, mask)
        return self.linear(self.op("MatMul", self.op("Softmax", scores), v))

    def feed_forward(self, x, activation="Relu", hidden=2 * WIDTH):
        return self.linear(self.op(activation, self.linear(x, WIDTH, hidden)), hidden)

    def layer(self, x, mask, *, past=None, memory=None, post_norm=False, edit=None):
        def branch(x, compute, epsilon=1e-5):
            if post_norm:
                return self.norm(self.op("Add", compute(x), x), epsilon)
            return self.op("Add", x, compute(self.norm(x, epsilon)))

        x = self.op("Tanh", x) if edit == "node first" else x
        x = branch(x, lambda h: self.attention(h, h, mask, past))
        x = x if memory is None else branch(x, lambda h: self.attention(h, memory, None))
        x = self.op("Tanh", x) if edit == "node within" else x
        changes = {
            "op": lambda h: self.feed_forward(h, "Tanh"),
            "uncompilable": lambda h: self.feed_forward(h, "Softsign"),
            "width": lambda h: self.feed_forward(h, hidden=3 * WIDTH),
            "adapter": lambda h: self.op("Add", self.feed_forward(h), self.linear(self.linear(h, 4, 1), 1)),
        }
        x = branch(x, changes.get(edit, self.feed_forward), 1e-3 if edit == "scalar" else 1e-5)
        return self.op("Tanh", x) if edit == "node last" else x

    def mask(self, name):
        return self.op("Mul", self.op("Neg", self.op("Abs", self.input(name, "T,1"))), self.weight(1))

    def model(self, result):
        outputs = ", ".join(f"float[?,?] {name}" for name in [result, *self.outputs])
        text = f"g ({', '.join(self.inputs)}) => ({outputs}) {{ {' '.join(self._lines)} }}"
        proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> {text}')
        proto.graph.initializer.extend(
            map(onnx.numpy_helper.from_array, self._weights.values(), self._weights)
        )
        return ir.from_proto(proto)


def transformer(layers, *, cache=False, post_norm=False, masks=1, edits=None, seed=0):
    stack = Stack(seed)
    x = stack.op("Add", stack.op("Sin", stack.input("x")), stack.weight(WIDTH))
    x = stack.norm(x) if post_norm else x
    tables = [stack.mask(f"mask{i}") for i in range(masks)]
    for i in range(layers):
        past = stack.input(f"past{i}", f"P,{WIDTH}") if cache else None
        x = stack.layer(x, tables[i % masks], past=past, post_norm=post_norm, edit=(edits or {}).get(i))
    return stack.model(stack.linear(x if post_norm else stack.norm(x), WIDTH, 7))


def feeds_for(model):
    rng = np.random.default_rng(0)
    return {
        value.name: rng.standard_normal([d if isinstance(d, int) else 3 for d in value.shape], np.float32)
        for value in model.graph.inputs
    }
