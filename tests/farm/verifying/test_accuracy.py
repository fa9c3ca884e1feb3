import functools
import json
import subprocess
import sys

import numpy as np
import pytest

from farm.manifest import Expect
from farm.reporting.text import beside
from farm.verifying.accuracy import output_errors
from farm.verifying.figures import Measurement, ModelErrors, OutputErrors
from farm.verifying.judge import judge

MASK = np.finfo(np.float32).min


def measured(*pairs):
    found = (
        output_errors(*(each if type(each) is dict else np.array(each) for each in pair)) for pair in pairs
    )
    outputs = {"y": functools.reduce(OutputErrors.worst_with, found)}
    stored = Measurement(variant="v", host="h", source=ModelErrors(outputs=outputs, their_outputs=("y",)))
    return Measurement.model_validate(json.loads(stored.model_dump_json()))


def judged(*pairs, **expect):
    expect = Expect(**expect or {"tolerance": 0.01, "min_cosine": 0.999})
    return [gate.passed for gate in judge(measured(*pairs), expect).gates]


@pytest.mark.parametrize(
    ("actual", "expected", "passed"),
    [
        ([1.0, 2.0], [1.005, 2.0], [True, True]),
        ([2.0, 4.0], [1.0, 2.0], [False, True]),
        ([1e-3, 0.0], [0.0, 1e-3], [True, False]),
        ([0.0, 0.0], [0.0, 0.0], [True, True]),
        ([0.0, 0.0], [1.0, 0.0], [False, False]),
        ([1e200, 1e200], [1e200, -1e200], [False, False]),
        ([np.nan, -np.inf, 1.0], [np.nan, -np.inf, 1.001], [True, True]),
        ([np.nan, 1.0], [1.0, 1.0], [False, False]),
        ([1.0, 1.0], [np.nan, 1.0], [False, False]),
        ([np.inf, 1.0], [-np.inf, 1.0], [False, False]),
        ([MASK, 1.0, 0.0], [MASK, 0.0, 1.0], [False, False]),
        ([30_000], [30_001], [False, False]),
        ([30_000], [30_000], [True, True]),
        ([1], [1.0], [False, False]),
        (["a"], ["b"], [False, False]),
        ([1.0, 1.0], [[1.0, 1.0]], [False, False]),
        (2.0, 2.001, [True, True]),
        ([], [], [True, True]),
        ({"a": 1.0, "b": 0.0}, {"b": 0.0, "a": 1.0}, [True, True]),
        ({"a": 1.0}, {"b": 1.0}, [False, False]),
    ],
)
def test_each_figure(actual, expected, passed):
    assert judged((actual, expected)) == passed


def test_the_worst_sample_decides():
    good, bad = ([1.0, 2.0], [1.0, 2.0]), ([1.0, 2.0], [2.0, 1.0])
    assert judged(good, bad, good) == [False, False]


def test_a_figure_is_never_rounded_onto_its_limit():
    shown = [beside(*pair) for pair in [(5.0004, 5), (5, 5), (4.56789, 5), (12345.6, 5), (np.inf, 1)]]
    assert shown == ["5.0004", "5", "4.57", "12346", "inf"]


@pytest.mark.parametrize(
    ("actual", "expected", "relative", "row_cosine"),
    [
        ([[300, 400], [0, 5]], [[300, 400], [5, 0]], (50 / 250_025) ** 0.5, 0),  # A small row counts in full.
        ([[[3], [4]]], [[[4], [3]]], 2**0.5 / 5, 0.96),
        ([3, 4], [4, 3], 2**0.5 / 5, 0.96),
        ([[3], [4]], [[4], [3]], 2**0.5 / 5, 0.96),  # Scores are one row, since each alone has only a sign.
        (3, 4, 0.25, 1),
        ([[0, 0], [3, 4]], [[0, 0], [4, 3]], 2**0.5 / 5, 0.96),
        ([[0, 1], [3, 4]], [[0, 0], [3, 4]], 0.2, 0),
        ([1e-9, 0], [0, 0], 1, 0),
        ([[MASK, 3, 4], [MASK] * 3], [[MASK, 4, 3], [MASK] * 3], 2**0.5 / 5, 0.96),
        ([np.float32(-1e30), 3, 4], [-1e30, 4, 3], 2**0.5 / 5, 0.96),
        ([-np.inf, np.nan, 3, 4], [-np.inf, np.nan, 4, 3], 2**0.5 / 5, 0.96),
        ([3e200, 4e200], [4e200, 3e200], 2**0.5 / 5, 0.96),
        ([3e-200, 4e-200], [4e-200, 3e-200], 2**0.5 / 5, 0.96),
        ([1e300], [1e-300], sys.float_info.max, 1),
        (np.zeros((0, 4)), np.zeros((0, 4)), 0, 1),
    ],
)
def test_the_relative_error_and_the_worst_row(actual, expected, relative, row_cosine):
    errors = measured((np.array(actual, float), np.array(expected, float))).source.outputs["y"]
    assert (errors.relative_error, errors.row_cosine) == pytest.approx((relative, row_cosine))


def test_one_measurement_serves_any_limits():
    pair = [[300.0, 400], [3, 4]], [[300.0, 400], [4, 3]]
    assert judged(pair, max_relative_error="0.29 %", min_cosine=0.99, min_row_cosine=0.95) == [True] * 3
    assert judged(pair, max_relative_error=0.0028, min_cosine=0.99, min_row_cosine=0.97) == [
        False,
        True,
        False,
    ]


def test_a_difference_without_a_size_misses_every_gate_and_has_no_figure():
    found = judge(measured(([np.nan, 1], [1.0, 1])), Expect(max_relative_error=9, min_row_cosine=-1))
    assert ([gate.passed for gate in found.gates], found.accuracy.relative_error) == ([False, False], None)
    assert 'but output "y" has nan at [0]' in found.accuracy.detail


def test_judging_loads_no_numerical_library():
    script = "import sys, farm.building.job.verification; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "onnxruntime"} & set(loaded.split())
