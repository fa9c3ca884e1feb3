"""Stored expressions of sizes, against the shape analysis."""

import itertools

import pytest

from farm_runtime import UsageError
from farm_runtime.bundle.sizes import evaluate, symbols_of
from passes.shapes import Expr


@pytest.mark.parametrize(
    "text",
    ["n", "-n//3", "(m - 2*n + 1)//2", "n % m", "min(n, 4)*max(m, n - 1, 2)", "max(m, n)*min(m, n, 1)"],
)
def test_stored_sizes_mean_what_the_shape_analysis_meant(text):
    expression = Expr.parse(text)
    assert set(symbols_of(str(expression))) == {symbol.name for symbol in expression.symbols()}
    for n, m in itertools.product(range(7), range(1, 5)):
        assert evaluate(str(expression), {"n": n, "m": m}) == expression.evaluate({"n": n, "m": m})


@pytest.mark.parametrize("text", ["n ** n", "print(n)", "n.real", "'n'", "k", "(" * 500])
def test_a_stored_size_is_never_run_as_code(text):
    with pytest.raises(UsageError, match="damaged"):
        evaluate(text, {"n": 9})
