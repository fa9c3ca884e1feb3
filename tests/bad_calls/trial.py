"""Builds an example with default options, and judges the answers to its bad calls."""

from dataclasses import dataclass, field

import numpy as np

import farm
from tests.bad_calls import answering
from tests.bad_calls.answering import Crash, Refusal
from tests.bad_calls.calls import bad_calls


@dataclass
class Findings:
    is_compiled: bool = False
    calls: int = 0
    refused: int = 0
    """By the session."""
    faults: list = field(default_factory=list)
    stricter: list = field(default_factory=list)
    """Calls that a session refuses although onnxruntime gives some answer."""


def try_example(example, lab):
    built = lab.build(example.model)
    if not built.report.ok:
        error = built.report.jobs[0].error  # Some of ONNX's function bodies work only with static dims.
        return Findings(
            faults=[] if "neither IREE nor onnxruntime" in error else [f"the build failed: {error}"]
        )
    if built.variant.fallback_nodes:
        return Findings()
    labels, calls = zip(*bad_calls(example), strict=True)
    expected = answering.of_onnxruntime(built.model, calls)
    found = Findings(is_compiled=True, calls=len(calls))
    for label, want, got in zip(labels, expected, answering.of_session(built.bundle, calls), strict=True):
        found.refused += isinstance(got, Refusal)
        if fault := _fault(want, got):
            found.faults.append(f"session, {label}: {fault}")
        elif isinstance(got, Refusal) and isinstance(want, list):
            (found.faults if label == labels[0] else found.stricter).append(f"session, {label}: {got}")
    folder = farm.export(built.bundle, lab.folder / "export").parent
    names = [value.name for value in example.model.graph.input]
    for label, feeds, want in zip(labels, calls, expected, strict=True):
        got = answering.of_stock_runtime(folder, names, len(example.model.graph.output), feeds)
        if fault := _fault(want, got) or (label == labels[0] and isinstance(got, Refusal) and got):
            found.faults.append(f"export, {label}: {fault}")
    return found


def _fault(want, got):
    if isinstance(got, Crash):
        return f"it crashed with {got}"
    if isinstance(got, Refusal) or want == "too large to compare":
        return None
    if isinstance(want, str):
        return f"it answered, where onnxruntime says {want[-200:]}"
    for expected, actual in zip(want, got, strict=True):
        if expected.shape != actual.shape:
            return f"it gave the shape {actual.shape}, not {expected.shape}"
        # The stock runtime's integers have no sign, and a requantised result may be one step off.
        actual, step = actual.view(expected.dtype).astype(float), expected.dtype.name in ("int8", "uint8")
        is_close = np.isclose(actual, expected, 1e-2, 1 if step else 1e-2, equal_nan=True)
        if not is_close.all():
            return f"it gave {actual[~is_close][0]}, not {expected[~is_close][0]}"
    return None
