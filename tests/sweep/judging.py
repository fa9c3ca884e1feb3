"""Decides whether compiled code is right: onnxruntime says so, or where the two differ, float64 does."""

import copy
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from farm_runtime.engines.reference import OnnxRuntimeError, Reference
from tests.sweep.limits import LIMITS, Evidence
from tests.sweep.values import BF16, F16, F32, F64, FLOATS
from workers.check.reference.adapting import clear_unused_rows

TOLERANCES = {F64: 1e-12, F32: 2e-5, F16: 2e-3, BF16: 1.6e-2}


@dataclass(frozen=True)
class Judgement:
    wrong: str = ""
    limits: frozenset = frozenset()


def expected_of(case):
    """onnxruntime's outputs in each run, or None if it does not run the case."""
    clear_unused_rows((model := copy.deepcopy(case.model)).graph)
    try:
        session = Reference(model.SerializeToString(), threads=1)
        return [session.run(feeds) for feeds in case.runs]
    except OnnxRuntimeError:
        return None


def judge(case, results, expected):
    limits = set()
    for run, feeds in enumerate(case.runs):
        for place, (got, want) in enumerate(zip(results[run], expected[run], strict=True)):
            where = f"run {run}, {case.outputs[place]}"
            if got.shape != want.shape:
                return Judgement(f"{where}: shape {got.shape}, not {want.shape}")
            wrong = ~_close(case, got, want)
            if not wrong.any():
                continue
            truth = _in_float64(case, feeds, place, want.shape)
            if truth is not None:
                wrong &= ~_close(case, got, truth) & ~_nearer(got, want, truth)
            for limit in (limit for limit in LIMITS if case.op in limit.ops):
                covered = wrong & limit.covers(Evidence(case, feeds, got, want))
                if covered.any():
                    limits.add(limit.name)
                    wrong = wrong & ~covered
            if wrong.any():
                return Judgement(f"{where}: {_examples(feeds, wrong, got, want, truth)}")
    return Judgement(limits=frozenset(limits))


def _close(case, got, want):
    if got.dtype not in FLOATS:
        near = np.abs(got.astype(F64) - want.astype(F64)) <= 1
        is_rare = np.count_nonzero(got != want) <= 1 + got.size // 200
        return np.asarray(near if case.rounds and is_rare else got == want)
    with np.errstate(all="ignore"):
        ours, theirs = got.astype(F64), want.astype(got.dtype).astype(F64)
        largest = np.max(np.abs(theirs), where=np.isfinite(theirs), initial=0) if case.cancels else 0
        step = float(np.nextafter(np.zeros((), got.dtype), np.ones((), got.dtype)))
        allowed = TOLERANCES[got.dtype] * np.maximum(np.abs(theirs), max(case.floor, largest)) + step
        near = np.isfinite(theirs) & (np.abs(ours - theirs) <= allowed) & (not case.exact)
        return np.asarray(near | (ours == theirs) | (np.isnan(ours) & np.isnan(theirs)))


def _nearer(got, want, truth):
    if got.dtype not in FLOATS:
        return np.False_
    with np.errstate(all="ignore"):
        theirs = np.abs(want.astype(F64) - truth)
        return np.isfinite(theirs) & (np.abs(got.astype(F64) - truth) <= theirs)


def _in_float64(case, feeds, place, shape):
    """By ONNX's own evaluator. None if it lacks the op, or reads it so that the shape differs."""

    def widened(array):
        return array.astype(F64) if array.dtype in FLOATS else array

    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    del model.graph.initializer[:]
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            wide = {name: widened(array) for name, array in (feeds | case.constants).items()}
            truth = np.asarray(ReferenceEvaluator(model).run(None, wide)[place])
        except Exception:  # It raises anything.
            return None
    return truth if truth.shape == shape else None


def _examples(feeds, wrong, got, want, truth):
    places = np.flatnonzero(wrong)
    lines = [f"{places.size} of {got.size} differ"]
    for place in dict.fromkeys(places[[0, places.size // 2, -1]]):
        given = " ".join(f"{name}={a.flat[place]!s}" for name, a in feeds.items() if a.shape == got.shape)
        decided = "" if truth is None else f" ({truth.flat[place]!s})"
        lines.append(f"[{place}] {given} -> {got.flat[place]!s}, not {want.flat[place]!s}{decided}")
    return "; ".join(lines)
