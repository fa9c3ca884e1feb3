import numpy as np
import pytest

from workers.check.compare import difference, largest_error

NAN, INF = np.nan, np.inf


def floats(*values, dtype=np.float32):
    return np.array(values, dtype)


@pytest.mark.parametrize(
    ("dtype", "rounding", "fault"),
    [(np.float16, 1e-3, 2e-2), (np.float32, 1e-5, 1e-3), (np.float64, 1e-12, 1e-6)],
)
def test_the_tolerance_follows_the_type(dtype, rounding, fault):
    expected = floats(1, -2, 3, dtype=dtype)
    assert difference((expected * (1 + rounding)).astype(dtype), expected) is None
    assert "3 of 3 elements differ" in difference((expected * (1 + fault)).astype(dtype), expected)


def test_shapes_and_types_are_compared():
    assert "shape [1, 2] where onnxruntime has [2]" in difference(floats([1, 2]), floats(1, 2))
    assert "type float64" in difference(floats(1, dtype=np.float64), floats(1))
    assert difference(floats(), floats()) is None
    assert difference(np.float32([1]).reshape(()), np.float32([2]).reshape(())) is not None


def test_integers_conditions_and_strings_are_exact():
    large = np.array([2**62, 5])
    assert difference(large.copy(), large) is None
    assert "at [0]" in difference(large + np.array([1, 0]), large)
    assert difference(np.array([True]), np.array([False])) is not None
    assert difference(np.array(["a"], object), np.array(["b"], object)) is not None


def test_one_wrong_element_in_a_large_tensor_is_found_and_placed():
    expected = np.random.default_rng(0).standard_normal((1000, 700)).astype(np.float32)
    actual = expected.copy()
    actual[998, 3] += 0.01
    assert "at [998, 3]" in difference(actual, expected)


def test_cancellation_is_judged_by_the_size_of_the_neighbours():
    assert difference(floats(100, -200, 1e-3), floats(100, -200, 0)) is None
    assert difference(floats(0.1, -0.2, 1e-3), floats(0.1, -0.2, 0)) is not None


def test_a_mask_does_not_hide_errors_beside_it():
    masked = [-3e38] * 9
    assert difference(floats(*masked, 1.01), floats(*masked, 1)) is not None


def test_nan_and_infinity():
    special = floats(NAN, INF, -INF, 1)
    assert difference(special.copy(), special) is None
    for wrong in (floats(0, INF, -INF, 1), floats(NAN, 3e38, -INF, 1), floats(NAN, INF, INF, 1)):
        assert difference(wrong, special) is not None
    assert difference(floats(0), floats(NAN), nan_is_defined=False) is None
    assert difference(floats(NAN), floats(0), nan_is_defined=False) is not None


def test_amplified_rounding_excuses_errors_of_its_own_size_and_number():
    expected = np.ones(100, np.float32)

    def off(count, by):
        return expected + np.float32(by) * (np.arange(100) < count)

    def noise():
        return [off(2, 0.01)]

    assert difference(off(3, 0.02), expected, equally_right=noise) is None
    assert difference(off(3, 0.5), expected, equally_right=noise) is not None
    assert difference(off(50, 0.01), expected, equally_right=noise) is not None


def test_noise_is_measured_only_when_needed():
    assert difference(floats(1), floats(1), equally_right=lambda: pytest.fail("measured")) is None


def test_the_largest_error_leaves_out_what_is_not_finite():
    assert largest_error(floats(1, NAN, INF), floats(1.5, 0, INF)) == 0.5
