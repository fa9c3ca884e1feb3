"""Parses, scrambles, cuts and runs the small models of the clustering and shard tests."""

import random

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from passes.clustering import ClusteringOptions, clusters_of, mark_for_compilation
from passes.shapes import ShapeAnalysis
from passes.shards import encapsulate

UNCOMPILABLE = "Softsign"


def parse(text, opsets='"" : 18'):
    return ir.from_proto(onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]>\n{text}"))


def refuse_softsign(node):
    return "no Softsign here" if node.op_type == UNCOMPILABLE else None


def mark(model, refusal=refuse_softsign, **options):
    mark_for_compilation(model, ShapeAnalysis(model), refusal, ClusteringOptions(**options))
    return clusters_of(model)


def uses_of(model, clusters):
    return encapsulate(model, ShapeAnalysis(model), [cluster.nodes for cluster in clusters])


def whole(model):
    """The whole graph as one use."""
    return encapsulate(model, ShapeAnalysis(model), [list(model.graph)])[0]


def name_of(node):
    return next(value.name for value in node.outputs if value.name)


def compiled(clusters):
    """Each compiled cluster as the sorted names of its nodes' first outputs."""
    return sorted(" ".join(sorted(map(name_of, c.nodes))) for c in clusters if c.reason is None)


def reasons(clusters):
    return {name_of(c.nodes[0]): c.reason for c in clusters if c.reason is not None}


def run(serialised, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(serialised, options).run(None, feeds)


def run_uses(model, uses, feeds):
    """Runs shards one after another, as a bundle would."""
    known = {value: value.const_value.numpy() for value in model.graph.initializers.values()}
    known |= {value: feeds[value.name] for value in model.graph.inputs if value.name in feeds}
    for use in uses:
        given = {f"x{i}": known[value] for i, value in enumerate(use.inputs)}
        given |= {f"p{i}": value.const_value.numpy() for i, value in enumerate(use.parameters)}
        known.update(zip(use.outputs, run(use.shard.graph, given), strict=True))
    return [known[value] for value in model.graph.outputs]


def assert_same_answers(model, uses, feeds):
    expected = run(ir.to_proto(model).SerializeToString(), feeds)
    for got, want in zip(run_uses(model, uses, feeds), expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def scrambled(model, seed):
    """A copy with other names, doc strings and attribute order, and its nodes in another valid order.

    Each node of the main graph keeps its old name in the metadata `was`.
    """
    rng = random.Random(seed)
    copy = ir.from_proto(ir.to_proto(model))
    for node in copy.graph:
        node.metadata_props["was"] = name_of(node)
    dims = {}
    for graph in (copy.graph, *copy.graph.subgraphs()):
        nodes = list(graph)
        for value in [*graph.inputs, *graph.initializers.values(), *(v for n in nodes for v in n.outputs)]:
            if value.name:
                value.name, value.doc_string = f"secret{rng.getrandbits(48)}", "secret"
            if value.shape is not None:
                value.shape = ir.Shape([_renamed(dim, dims, rng) for dim in value.shape])
        for node in nodes:
            node.name, node.doc_string = f"secret{rng.getrandbits(48)}", "secret"
            for name in reversed(list(node.attributes)):
                node.attributes.add(node.attributes.pop(name))
        rng.shuffle(nodes)
        graph.name = "secret"
        graph.remove(nodes)
        graph.extend(nodes)
    copy.graph.sort()
    return copy


def _renamed(dim, dims, rng):
    if isinstance(dim, int) or dim.value is None:
        return dim
    return dims.setdefault(dim.value, f"secret{rng.getrandbits(48)}")


def random_model(seed, size=40):
    """A random graph over float[N,4], with weights, scalars, captured values and uncompilable nodes."""
    rng = random.Random(seed)
    values, lines, constants, unread = ["a", "b"], [], [], {}
    for i in range(size):
        p, q = rng.choice(values[-3:]), rng.choice(values)
        constants.append(f"float[4] w{i} = {{{', '.join(str(rng.randint(-9, 9) / 8) for _ in range(4))}}}")
        constants.append(f"float s{i} = {{{rng.randint(1, 3) / 4}}}")
        line, read = rng.choice(
            [
                (f"{rng.choice(['Relu', 'Neg', 'Tanh', 'Identity'])}({p})", [p]),
                (f"{rng.choice(['Add', 'Sub', 'Max'])}({p}, {q})", [p, q]),
                (f"Sub({q}, {p})", [p, q]),
                (f"{UNCOMPILABLE}({p})", [p]),
                (f"Mul({p}, {rng.choice('ws')}{rng.randint(0, i)})", [p]),
                (f"LeakyRelu<alpha = 0.{rng.randint(1, 3)}>({p})", [p]),
                (f"Reshape({p}, d{i})", [p, q]),
                (
                    f"If(c) <then_branch = t{i} () => (float[N,4] t{i}) {{ t{i} = Add({p}, w{i}) }},"
                    f" else_branch = e{i} () => (float[N,4] e{i}) {{ e{i} = Neg({q}) }}>",
                    [p, q],
                ),
            ]
        )
        lines += [f"d{i} = Shape({q})"] if line.startswith("Reshape") else []
        lines.append(f"v{i} = {line}")
        values.append(f"v{i}")
        unread = {name: None for name in [*unread, f"v{i}"] if name not in read}
    outputs = ", ".join(f"float[N,4] {name}" for name in unread)
    header = f"g (float[N,4] a, float[N,4] b, bool c) => ({outputs}) <{', '.join(constants)}>"
    return parse(header + "{\n" + "\n".join(lines) + "\n}")


def random_feeds(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal((3, 4), np.float32) for name in "ab"} | {"c": np.array(seed % 2 == 0)}
