"""A few small graphs for each compiled op, each with one valid call, and with as many dims left open as can be."""

import copy
import itertools
import random
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from benchmarks.operators import plain_cases
from farm_runtime.engines.reference import OnnxRuntimeError, Reference
from passes.folding import fold_shapes
from passes.needs.agreements import agreements, are_over, may_broadcast_unforeseen
from passes.ops import record_of
from passes.opsets.upgrade import upgrade_opset
from passes.shapes import ShapeError
from tests.sweep.cases import all_cases
from workers.iree_backend.stages.refusing import refusal

_MOST_ELEMENTS, _MOST_INPUTS = 20_000, 12
_TYPES = {np.dtype(name) for name in ("bool", "float32", "int8", "int32", "int64", "uint8")}


@dataclass
class Example:
    op: str
    model: onnx.ModelProto
    feeds: dict

    def __str__(self):
        return " ".join(onnx.printer.to_text(self.model.graph).split())[:600]

    def with_fixed_dims(self):
        return Example(self.op, _declared(self, set()), self.feeds)


def examples(forms, seed, ops=None):
    """Up to so many `forms` of each op, and one more in which data decide the sizes of its operands."""
    by_op = defaultdict(dict)
    found = list(_valid_calls())
    random.Random(seed).shuffle(found)
    for example in found:
        by_op[example.op].setdefault(_form(example.model), []).append(example)
    for op, kinds in sorted(by_op.items()):
        if ops is None or op in ops:
            # Those with the most operands have the most ways to go wrong.
            ranked = sorted(kinds.values(), key=lambda alike: -len(alike[0].feeds))
            ranked = [*ranked[:1], *random.Random(seed).sample(ranked[1:], len(ranked) - 1)]
            firsts = (next(filter(_is_usable, alike), None) for alike in ranked)
            chosen = list(itertools.islice(filter(None, firsts), forms))
            yield from map(_opened, chosen)
            yield from filter(None, map(_sized_by_data, list(filter(_has_compress, chosen))[:1]))


def _valid_calls():
    """From the sweep, whose graphs have constants, and from ONNX's node tests, which have none."""
    calls = [(case.model, case.runs[0]) for case in all_cases()]
    for case in plain_cases():
        if len(case.model.graph.node) == 1:
            names = [value.name for value in case.model.graph.input]
            calls.append((case.model, dict(zip(names, case.data_sets[0][0], strict=False))))
    mild = np.random.default_rng(0)
    for model, feeds in calls:
        arrays = {name: np.asarray(array) for name, array in feeds.items() if name != "open"}
        if "open" in feeds:  # The sweep's own way to say which dims are dynamic.
            del model.graph.input[0]
        if arrays and all(
            each.dtype in _TYPES and 0 < each.size <= _MOST_ELEMENTS for each in arrays.values()
        ):
            node = model.graph.node[-1]
            if record_of(node).is_compiled and len(arrays) <= _MOST_INPUTS:
                yield Example(
                    node.op_type, model, {name: _tamed(each, mild) for name, each in arrays.items()}
                )


def _tamed(array, mild):
    """Hard values are the sweep's business. A few floats may be scales or bounds, and stay."""
    is_wild = array.dtype.kind == "f" and not (np.abs(array) < 1000).all()
    return mild.uniform(0.1, 0.9, array.shape).astype(array.dtype) if is_wild else array


def _form(model):
    fed = {value.name for value in model.graph.input}
    return tuple(
        (
            node.domain,
            tuple(sorted(f"{a.name}{a.s}" for a in node.attribute)),
            *(n and n in fed for n in node.input),
        )
        for node in model.graph.node
    )


def _is_usable(example):
    try:
        results = Reference(example.model.SerializeToString(), threads=1).run(example.feeds)
    except OnnxRuntimeError:
        return False
    return all(each.dtype in _TYPES for each in results) and _is_compiled(_declared(example, set()))


def _is_compiled(proto, feeds=None):
    """And whether its code takes these feeds, as it would not if an open dim were to broadcast."""
    model = ir.serde.deserialize_model(copy.deepcopy(proto))
    try:
        upgrade_opset(model)
        shapes = fold_shapes(model)
    except ShapeError:
        return False
    inputs = set(model.graph.inputs)
    for need in agreements(model.graph, shapes) if feeds else ():
        if are_over((need.left, need.right), inputs):
            sizes = {each.name: feeds[each.source.name].shape[each.index] for each in need.symbols()}
            if (need.left - need.right).evaluate(sizes):
                return False
    nodes = model.graph.all_nodes()
    return not any(refusal(node, shapes) or may_broadcast_unforeseen(node, shapes, inputs) for node in nodes)


def _declared(example, open_axes):
    """Each open axis has a name of its own."""
    model = copy.deepcopy(example.model)
    del model.graph.value_info[:]
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape") if value.type.HasField("tensor_type") else None
    for number, value in enumerate(model.graph.input):
        array = example.feeds[value.name]
        dims = [
            f"d{number}_{axis}" if (value.name, axis) in open_axes else size
            for axis, size in enumerate(array.shape)
        ]
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, dims))
    return model


def _opened(example):
    open_axes = set()
    for place in [(name, axis) for name, array in example.feeds.items() for axis in range(array.ndim)]:
        if _is_compiled(_declared(example, open_axes | {place}), example.feeds):
            open_axes.add(place)
    return Example(example.op, _declared(example, open_axes), example.feeds)


def _has_compress(example):
    return any(onnx.defs.has("Compress", each.version, each.domain) for each in example.model.opset_import)


def _sized_by_data(example):
    """Each operand that can first goes through a Compress, whose mask is a further input."""
    found = None
    for name, array in example.feeds.items():
        for axis in range(array.ndim):
            earlier = found or example.with_fixed_dims()
            model, mask = copy.deepcopy(earlier.model), f"{name}_mask"
            for node in model.graph.node:
                node.input[:] = [f"{name}_kept" if each == name else each for each in node.input]
            model.graph.node.insert(
                0, onnx.helper.make_node("Compress", [name, mask], [f"{name}_kept"], axis=axis)
            )
            model.graph.input.append(
                onnx.helper.make_tensor_value_info(mask, onnx.TensorProto.BOOL, [array.shape[axis]])
            )
            if array.shape[axis] > 1 and _is_compiled(model):
                found = Example(example.op, model, earlier.feeds | {mask: np.ones(array.shape[axis], bool)})
                break
    return found
