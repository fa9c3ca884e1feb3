import numpy as np
import pytest

from farm.manifest import Expect
from farm.reporting.text import beside
from farm.verifying.accuracy import Accuracy

MASK = np.finfo(np.float32).min


def judged(*pairs, **expect):
    accuracy = Accuracy(Expect(**{"tolerance": 0.01, "min_cosine": 0.999, **expect}))
    for actual, expected in pairs:
        accuracy.add(*({"y": each if type(each) is dict else np.array(each)} for each in (actual, expected)))
    return [gate.passed for gate in accuracy.gates()]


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
