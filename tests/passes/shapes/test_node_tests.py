"""ONNX's own operator tests, as they are, with symbolic dims, and with their small operands as constants."""

import random
import warnings

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.backend.test.case.node import collect_testcases

from tests.passes.shapes.oracle import check_claims, check_folding, observe

RANDOM_OPS = {"Bernoulli", "Dropout", "Multinomial", "RandomNormalLike", "RandomUniformLike", "RandomUniform"}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(
            (case for case in collect_testcases(None) if case.data_sets), key=lambda case: case.name
        )


def prepare(case, form):
    model = ir.from_proto(case.model)
    arrays = [
        onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item
        for item in case.data_sets[0][0]
    ]
    feeds = {}
    for index, (value, array) in enumerate(zip(list(model.graph.inputs), arrays, strict=True)):
        array = np.asarray(array) if isinstance(array, np.generic) else array
        tensor = isinstance(array, np.ndarray) and isinstance(value.type, ir.TensorType)
        small = tensor and array.size <= 64 and array.dtype.kind in "iufb" and array.dtype.isbuiltin == 1
        if small and (form == "constant" or (form == "symbolic" and index and array.ndim <= 1)):
            model.graph.inputs.remove(value)
            value.const_value = ir.Tensor(array, name=value.name)
            model.graph.initializers.add(value)
            continue
        if tensor and form == "symbolic":
            value.shape = ir.Shape([f"n{index}_{axis}" for axis in range(array.ndim)])
        feeds[value.name] = array
    model.ir_version = max(model.ir_version, 4)
    return model, feeds


def check(cases, form):
    failures, ran, values, known = [], 0, 0, 0
    for case in cases:
        model, feeds = prepare(case, form)
        try:
            [observed] = observe(model, [feeds])
        except Exception:  # onnxruntime lacks the op or the type, so there is nothing to compare with
            continue
        ran += 1
        try:
            known += check_claims(model, observed)
            values += sum(
                isinstance(observed[v.name], np.ndarray) for n in model.graph for v in n.outputs if v.name
            )
            if not RANDOM_OPS & {node.op_type for node in model.graph}:
                check_folding(model, [feeds])
        except Exception as error:
            failures.append(f"{case.name}: {error!r:.300}")
    print(f"{form}: {ran} of {len(cases)} cases ran; {known} of {values} tensors have a known rank")
    assert not failures, "\n".join(failures)
    assert ran > len(cases) / 2
    assert known > values * 0.9


@pytest.mark.parametrize("form", ["plain", "symbolic", "constant"])
def test_a_sample_agrees_with_onnxruntime(cases, form):
    check(random.Random(0).sample(cases, 120), form)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["plain", "symbolic", "constant"])
def test_all_agree_with_onnxruntime(cases, form):
    check(cases, form)
