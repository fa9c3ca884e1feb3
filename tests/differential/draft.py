"""A graph in the making. Each node runs on onnxruntime as it is added, so the graph is valid for its feeds."""

import contextlib
import math
import os
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.differential import noise, values

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

FEEDS = 3
DECIDING_SHADOWS = 5
"""Only these decide which nodes are kept, so a seed gives the same graph with any number of shadows."""
_MOST_ELEMENTS = 20_000


class RejectedError(Exception):
    """The move gives no valid and well-defined node here."""


def require(condition):
    if not condition:
        raise RejectedError


def opsets(version):
    return [helper.make_opsetid("", version), helper.make_opsetid("com.microsoft", 1)]


def open_session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads, options.enable_cpu_mem_arena = 4, 1, False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=False
    )


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@dataclass(eq=False)
class Tensor:
    name: str
    runs: list
    """For each feed, its value and then its shadows."""
    constant: onnx.TensorProto | None = None

    @property
    def dtype(self):
        return self.runs[0][0].dtype

    @property
    def rank(self):
        return self.runs[0][0].ndim

    @property
    def shapes(self):
        return [run[0].shape for run in self.runs]

    @property
    def dims(self):
        """None for a dim that differs between the feeds."""
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*self.shapes, strict=True)]

    def info(self, dims=None):
        return helper.make_tensor_value_info(self.name, onnx_type(self.dtype), dims)


@dataclass
class Step:
    nodes: list
    operands: list
    results: list
    session: object = None
    """None for a node with a body, or a call: its results are put together from those of the inner steps."""
    is_exact: bool = False


class Draft:
    def __init__(self, seed, opset, sizes, shadows=DECIDING_SHADOWS):
        self.rng, self.opset, self.sizes = np.random.default_rng(seed), opset, sizes
        self._seed, self._width, self._count, self._runs = seed, 1 + shadows, 0, 0
        self.inputs, self.steps, self.functions = [], [], []
        self.pool = []
        """The tensors that a move may read."""

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def below(self, limit, least=0):
        require(limit > least)
        return int(self.rng.integers(least, limit))

    def name(self):
        self._count += 1
        return f"g{self._seed}_{self._count}"

    def tensor(self, arrays, constant=None):
        """One that is certain, from its value for each feed."""
        return Tensor(self.name(), [[np.asarray(array)] * self._width for array in arrays], constant)

    def constant(self, array, dtype=None):
        array = np.asarray(array, dtype)
        made = self.tensor([array] * FEEDS, numpy_helper.from_array(array))
        made.constant.name = made.name
        return made

    def weights(self, dtype, shape, style="usual"):
        return self.constant(values.draw(self.rng, dtype, shape, style))

    def input(self, dtype, dims, style=None, arrays=None):
        """A dim is a number or the name of a size. Some are declared without that name."""
        style = style or values.draw_style(self.rng, dtype)
        shapes = [[sizes.get(dim, dim) for dim in dims] for sizes in self.sizes]
        made = self.tensor(arrays or [values.draw(self.rng, dtype, shape, style) for shape in shapes])
        declared = [None if isinstance(dim, str) and self.chance(0.05) else dim for dim in dims]
        self.inputs.append((made, made.info(declared)))
        return made

    def pick(self, kinds="fiub", ranks=range(6)):
        """Mostly a recent tensor, so that graphs grow deep."""
        fitting = [each for each in self.pool if each.dtype.kind in kinds and each.rank in ranks]
        require(fitting)
        return fitting[-1] if self.chance(0.6) else self.choose(*fitting)

    def node(self, op, operands, outputs, settings, domain=""):
        """A setting becomes an attribute or an operand, whichever this opset makes it."""
        operands, attributes = list(operands), dict(settings)
        if not domain:
            require(onnx.defs.has(op, self.opset))
            schema = onnx.defs.get_schema(op, self.opset)
            places = [each.name.lower() for each in schema.inputs]
            for name in [name for name in settings if name not in schema.attributes]:
                require(name in places)
                given = attributes.pop(name)
                operands += [None] * (places.index(name) + 1 - len(operands))
                operands[places.index(name)] = given if isinstance(given, Tensor) else self.constant(given)
        require(not any(isinstance(given, Tensor) for given in attributes.values()))
        plain = {
            name: each.tolist() if isinstance(each, np.generic | np.ndarray) else each
            for name, each in attributes.items()
        }
        require([] not in plain.values())
        names = [each.name if each else "" for each in operands]
        return helper.make_node(op, names, outputs, domain=domain, **plain), [
            each for each in operands if each
        ]

    def op(self, op, *operands, outputs=1, domain="", is_exact=False, **settings):
        """`is_exact` is for an op that rounds as IEEE 754 says, with no neighbour that it could be fused with."""
        node, read = self.node(op, operands, [self.name() for _ in range(outputs)], settings, domain)
        results = self.add([node], read, node.output, is_exact=is_exact)
        return results[0] if outputs == 1 else results

    def add(self, nodes, operands, outputs, *, is_exact=False):
        """Nodes that run as one step, because what passes between them is no tensor."""
        operands = list(dict.fromkeys(operands))
        graph = helper.make_graph(
            nodes,
            "step",
            [each.info() for each in operands if not each.constant],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [each.constant for each in operands if each.constant],
        )
        try:
            session = open_session(helper.make_model(graph, opset_imports=opsets(self.opset), ir_version=10))
        except Exception:
            raise RejectedError from None
        step = Step(nodes, operands, [Tensor(name, []) for name in outputs], session, is_exact)
        self.run(step)
        self.steps.append(step)
        return step.results

    def run(self, step):
        """Sets the step's results from its operands as they are now."""
        require(step.session)
        self._runs += 1
        op = step.nodes[-1].op_type
        by_feed = []
        for feed in range(FEEDS):
            plain = self._evaluate(step, feed, 0)
            by_feed.append([plain, *(self._shadow(step, feed, n, plain) for n in range(1, self._width))])
        for place, result in enumerate(step.results):
            result.runs = [[results[place] for results in runs] for runs in by_feed]
            require(len({len(shape) for shape in result.shapes}) == 1 and result.rank <= 5)
            require(max(map(math.prod, result.shapes)) <= _MOST_ELEMENTS)
            require(all(noise.is_settled(op, run[0], run[1 : 1 + DECIDING_SHADOWS]) for run in result.runs))
            if result.dtype == np.float16:  # Whether an overflow shows depends on where it is rounded.
                was_finite = all(np.isfinite(run[0]).all() for each in step.operands for run in each.runs)
                is_finite = all(np.isfinite(run[0]).all() for run in result.runs)
                require(is_finite or not (was_finite or noise.is_inexact(op) or op == "Cast"))

    def _shadow(self, step, feed, shadow, plain):
        if shadow <= DECIDING_SHADOWS:
            return self._evaluate(step, feed, shadow)
        with contextlib.suppress(RejectedError):
            results = self._evaluate(step, feed, shadow)
            if [each.shape for each in results] == [each.shape for each in plain]:
                return results
        return plain

    def _evaluate(self, step, feed, shadow):
        node = step.nodes[-1]
        op, given = node.op_type, {each.name: each.runs[feed][shadow] for each in step.operands}
        operands = [given[name] for name in node.input if name in given]
        target = next((helper.tensor_dtype_to_np_dtype(a.i) for a in node.attribute if a.name == "to"), None)
        require(noise.is_defined(op, operands, target))
        feeds = {each.name: given[each.name] for each in step.operands if not each.constant}
        is_shaken = shadow and not step.is_exact
        if is_shaken:
            rng = np.random.default_rng([self._seed, self._runs, feed, shadow])
            feeds = {name: noise.shaken_operand(op, array, rng) for name, array in feeds.items()}
        try:
            results = step.session.run(None, feeds)
        except Exception:
            raise RejectedError from None
        return [noise.shaken_result(op, each, operands, rng) for each in results] if is_shaken else results

    def attempt(self, move):
        """Returns what the move made, or else None and leaves the graph as it was."""
        lists = (self.inputs, self.steps, self.functions, self.pool)
        lengths = [len(each) for each in lists]
        try:
            return move(self)
        except RejectedError:
            for each, length in zip(lists, lengths, strict=True):
                del each[length:]
            return None
