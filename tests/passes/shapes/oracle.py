"""Checks the analysis and the folding against what onnxruntime computes."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from passes.folding import fold_shapes
from passes.shapes import ShapeAnalysis, Unknown


def parse(text, opset=18):
    """A model from a graph in ONNX's text syntax, and any functions after it."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "local" : 1'
    return ir.from_onnx_text(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")


def named(model, name):
    return ir.convenience.create_value_mapping(model.graph)[name]


def shape_of(model, name, analysis=None):
    shape = (analysis or ShapeAnalysis(model)).shape(named(model, name))
    return shape if isinstance(shape, Unknown) else ", ".join(map(str, shape))


def session(proto):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.enable_mem_reuse = False  # which trusts the shapes that the model declares
    options.log_severity_level = 4
    if folder := proto.doc_string:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    return ort.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])


def to_proto(model):
    """Notes where the external data is, for `session`."""
    proto = ir.to_proto(model)
    tensors = [value.const_value for value in model.graph.initializers.values()]
    proto.doc_string = next((str(t.base_dir) for t in tensors if isinstance(t, ir.ExternalTensor)), "")
    return proto


def observe(model, runs):
    """For each set of feeds, every value of the main graph by name."""
    proto = to_proto(model)
    names = [name for node in proto.graph.node for name in node.output if name]
    del proto.graph.value_info[:], proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    runner = session(proto)
    for feeds in runs:
        yield feeds | dict(zip(names, runner.run(names, feeds), strict=True))


def check_claims(model, observed, analysis=None):
    """Asserts every dtype, shape and element that the analysis claims. Returns how many shapes it knew."""
    analysis = analysis or ShapeAnalysis(model)
    values = [value for node in model.graph for value in node.outputs if value.name]

    def evaluate(expr):
        sizes = {}
        for symbol in expr.symbols():
            source = symbol.source
            array = observed[source.name] if source.name in observed else source.const_value.numpy()
            sizes[symbol.name] = int((array.shape if symbol.kind == "shape" else array.ravel())[symbol.index])
        return expr.evaluate(sizes)

    known = 0
    for value in values:
        actual, info = observed[value.name], analysis.info(value)
        where = f"{value.name} of {value.producer().op_type}"
        if not isinstance(actual, np.ndarray):
            assert info.dtype is None, where
            continue
        if info.dtype is not None and info.dtype.numpy().isbuiltin == 1:
            assert info.dtype.numpy() == actual.dtype, where
        if info.shape is not None:
            known += 1
            assert tuple(map(evaluate, info.shape)) == actual.shape, f"{where}: {info.shape} {actual.shape}"
        if (integers := info.integers()) is not None:
            assert list(map(evaluate, integers)) == actual.ravel().tolist(), f"{where}: {integers} {actual}"
        elif (array := info.array()) is not None:
            assert array.tobytes() == actual.tobytes(), f"{where}: {array} {actual}"
    return known


def check_folding(model, runs):
    """Folds the model in place, and asserts that it stays valid and computes the very same."""
    before = session(to_proto(model))
    expected = [before.run(None, feeds) for feeds in runs]
    interface = [[value.name for value in side] for side in (before.get_inputs(), before.get_outputs())]
    del before
    analysis = fold_shapes(model)
    proto = to_proto(model)
    if not proto.doc_string:
        onnx.checker.check_model(proto)
    after = session(proto)
    assert [[value.name for value in side] for side in (after.get_inputs(), after.get_outputs())] == interface
    for feeds, outputs in zip(runs, expected, strict=True):
        for actual, wanted in zip(after.run(None, feeds), outputs, strict=True):
            if isinstance(wanted, np.ndarray):
                np.testing.assert_array_equal(actual, wanted, strict=True)
            else:
                np.testing.assert_equal(actual, wanted)
    return analysis


def random_feeds(model, sizes, seed=0):
    rng = np.random.default_rng(seed)
    feeds = {}
    for value in model.graph.inputs:
        shape = [dim if isinstance(dim, int) else sizes[dim.value] for dim in value.shape]
        numbers = rng.normal(size=shape) if value.dtype.is_floating_point() else rng.integers(0, 2, shape)
        feeds[value.name] = np.asarray(numbers, value.dtype.numpy())
    return feeds
