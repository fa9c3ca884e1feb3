"""Write a Llama-shaped ONNX decoder of any depth, with seeded weights, using onnx alone.

    python -m benchmarks.decoder decoder-126.onnx --layers 126

The model maps `input_ids` [batch_size, sequence_length] to `logits`. A layer is 63 nodes, spelled
out as an exporter would; the rotary tables and the causal mask are computed once and feed every layer.
"""

import argparse
import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

OPSET = 18
HEAD_SIZE = 32
QUERIES_PER_KEY = 2
WIDTH_STEP = HEAD_SIZE * QUERIES_PER_KEY


class _GraphWriter:
    """Collects nodes and initializers. Given a data file, it holds no weight beyond its own call."""

    def __init__(self, seed: int, data_file: BinaryIO | None) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, TensorProto] = {}
        self.scope = ""
        self._random = np.random.default_rng(seed)
        self._data_file = data_file

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.scope}/{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [f"{name}_output"], name, **attributes))
        return f"{name}_output"

    def constant(self, name: str, array: NDArray[Any]) -> str:
        self.initializers[name] = numpy_helper.from_array(array, name)
        return name

    def integers(self, value: int | list[int]) -> str:
        return self.constant(f"int64_{value}".replace(" ", ""), np.array(value, np.int64))

    def scalar(self, value: float) -> str:
        return self.constant(f"float_{value}", np.array(value, np.float32))

    def weight(self, name: str, shape: tuple[int, ...], deviation: float, mean: float = 0.0) -> str:
        name = f"{self.scope}.{name}.weight"
        array = self._random.standard_normal(shape, dtype=np.float32)
        array *= deviation
        array += mean
        if self._data_file is None:
            return self.constant(name, array)
        tensor = TensorProto(
            name=name, data_type=TensorProto.FLOAT, dims=shape, data_location=TensorProto.EXTERNAL
        )
        tensor.external_data.add(key="location", value=Path(self._data_file.name).name)
        tensor.external_data.add(key="offset", value=str(self._data_file.tell()))
        tensor.external_data.add(key="length", value=str(array.nbytes))
        self._data_file.write(array.data)
        self.initializers[name] = tensor
        return name

    def linear(self, name: str, x: str, inputs: int, outputs: int, gain: float = 1.0) -> str:
        return self.op("MatMul", x, self.weight(name, (inputs, outputs), gain / math.sqrt(inputs)))


def _position_tables(g: _GraphWriter, input_ids: str) -> tuple[str, str, str]:
    """The rotary cosines and sines, [length, HEAD_SIZE], and the additive mask, [length, length]."""
    length = g.op("Gather", g.op("Shape", input_ids), g.integers(1))
    positions = g.op("Range", g.integers(0), length, g.integers(1))
    rows = g.op("Unsqueeze", positions, g.integers([1]))
    frequencies = (10_000.0 ** -(np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)).astype(np.float32)
    angles = g.op("Mul", g.op("Cast", rows, to=TensorProto.FLOAT), g.constant("inv_freq", frequencies))
    angles = g.op("Concat", angles, angles, axis=-1)
    mask = g.op("Where", g.op("Greater", positions, rows), g.scalar(-1e9), g.scalar(0.0))
    return g.op("Cos", angles), g.op("Sin", angles), mask


def _rms_norm(g: _GraphWriter, name: str, x: str, width: int) -> str:
    variance = g.op("ReduceMean", g.op("Pow", x, g.scalar(2.0)), g.integers([-1]))
    scale = g.op("Reciprocal", g.op("Sqrt", g.op("Add", variance, g.scalar(1e-5))))
    return g.op("Mul", g.weight(name, (width,), 0.05, mean=1.0), g.op("Mul", x, scale))


def _attention(g: _GraphWriter, x: str, width: int, tables: tuple[str, str, str], gain: float) -> str:
    cos, sin, mask = tables
    leading_dims = g.op("Shape", x, end=2)
    split_shape = g.op("Concat", leading_dims, g.integers([-1, HEAD_SIZE]), axis=0)

    def heads(name: str, size: int) -> str:
        split = g.op("Reshape", g.linear(name, x, width, size), split_shape)
        return g.op("Transpose", split, perm=[0, 2, 1, 3])

    def rotate(t: str) -> str:
        half, last_axis = g.integers([HEAD_SIZE // 2]), g.integers([3])
        low = g.op("Slice", t, g.integers([0]), half, last_axis)
        high = g.op("Slice", t, half, g.integers([HEAD_SIZE]), last_axis)
        turned = g.op("Concat", g.op("Neg", high), low, axis=-1)
        return g.op("Add", g.op("Mul", t, cos), g.op("Mul", turned, sin))

    def repeat_for_queries(t: str) -> str:
        grouped = g.op("Unsqueeze", t, g.integers([2]))
        repeated = g.op("Expand", grouped, g.integers([1, 1, QUERIES_PER_KEY, 1, 1]))
        return g.op("Reshape", repeated, g.integers([0, width // HEAD_SIZE, -1, HEAD_SIZE]))

    queries = rotate(heads("q_proj", width))
    keys = repeat_for_queries(rotate(heads("k_proj", width // QUERIES_PER_KEY)))
    values = repeat_for_queries(heads("v_proj", width // QUERIES_PER_KEY))
    scores = g.op("MatMul", queries, g.op("Transpose", keys, perm=[0, 1, 3, 2]))
    scores = g.op("Add", g.op("Mul", scores, g.scalar(HEAD_SIZE**-0.5)), mask)
    mixed = g.op("Transpose", g.op("MatMul", g.op("Softmax", scores, axis=-1), values), perm=[0, 2, 1, 3])
    joined = g.op("Reshape", mixed, g.op("Concat", leading_dims, g.integers([-1]), axis=0))
    return g.linear("o_proj", joined, width, width, gain)


def _swiglu(g: _GraphWriter, x: str, width: int, gain: float) -> str:
    hidden = width * 11 // 4
    gate = g.linear("gate_proj", x, width, hidden)
    gated = g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), g.linear("up_proj", x, width, hidden))
    return g.linear("down_proj", gated, hidden, width, gain)


def _decoder(g: _GraphWriter, layers: int, width: int, vocabulary: int) -> None:
    g.scope = "model"
    x = g.op("Gather", g.weight("embed_tokens", (vocabulary, width), 1.0), "input_ids")
    tables = _position_tables(g, "input_ids")
    # All the branches together add about as much variance to the residual stream as it starts with.
    gain = (2 * layers) ** -0.5
    for layer in range(layers):
        g.scope = f"model.layers.{layer}"
        x = g.op("Add", x, _attention(g, _rms_norm(g, "attention_norm", x, width), width, tables, gain))
        x = g.op("Add", x, _swiglu(g, _rms_norm(g, "mlp_norm", x, width), width, gain))
    g.scope = "model"
    g.linear("lm_head", _rms_norm(g, "norm", x, width), width, vocabulary)
    g.nodes[-1].output[0] = "logits"


def write_decoder(
    path: Path | str,
    layers: int,
    *,
    width: int = 256,
    vocabulary: int = 1024,
    seed: int = 0,
    batch_size: int | str = "batch_size",
    sequence_length: int | str = "sequence_length",
    external_data: bool = True,
) -> Path:
    """Write the model to `path`. A dim is static if it is an int, and named if it is a string.

    With `external_data`, the weights stream one at a time into `<path>.data`.
    """
    if layers < 1 or vocabulary < 1:
        raise ValueError(f"layers and vocabulary must be at least 1, not {layers} and {vocabulary}")
    if width < 1 or width % WIDTH_STEP:
        raise ValueError(f"width must be a positive multiple of {WIDTH_STEP}, not {width}")
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f"{path.name}.data").open("wb") if external_data else nullcontext() as data_file:
        g = _GraphWriter(seed, data_file)
        _decoder(g, layers, width, vocabulary)
    graph = helper.make_graph(
        g.nodes,
        "decoder",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, [batch_size, sequence_length])],
        [
            helper.make_tensor_value_info(
                "logits", TensorProto.FLOAT, [batch_size, sequence_length, vocabulary]
            )
        ],
        list(g.initializers.values()),
    )
    onnx.save(helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)]), path)
    return path


def main() -> None:
    def dim(text: str) -> int | str:
        return int(text) if text.isdigit() else text

    parser = argparse.ArgumentParser(description="Write a Llama-shaped ONNX decoder with seeded weights.")
    parser.add_argument("path", type=Path)
    parser.add_argument("--layers", type=int, required=True)
    parser.add_argument("--width", type=int, default=256, help=f"a multiple of {WIDTH_STEP}")
    parser.add_argument("--vocabulary", type=int, default=1024)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch-size", type=dim, default="batch_size", help="a number or a name")
    parser.add_argument("--sequence-length", type=dim, default="sequence_length", help="a number or a name")
    parser.add_argument("--external-data", action=argparse.BooleanOptionalAction, default=True)
    try:
        print(write_decoder(**vars(parser.parse_args())))
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
