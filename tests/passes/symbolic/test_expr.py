import operator
import random
import subprocess
import sys

import pytest

from passes.shapes import Expr, Symbol
from passes.symbolic.expr import broadcast_of, extremum

NAMES = ("a", "b", "c")
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def random_text(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice([*NAMES, *NAMES, str(rng.randint(-3, 6))])
    left, right = random_text(rng, depth - 1), random_text(rng, depth - 1)
    kind = rng.choice(["+", "-", "*", "+", "-", "//", "%", "min", "max", "broadcast"])
    if kind in ("min", "max"):
        return f"{kind}({left}, {right})"
    if kind == "broadcast":
        return f"(max({left}, {right})*min({left}, {right}, 1))"
    if kind in ("//", "%") and rng.random() < 0.8:
        right = rng.choice(["2", "3", "4", "6", "(-2)"])
    return f"({left} {kind} {right})"


def samples(seed, count):
    """Random expressions, each with its values by Python's own arithmetic."""
    rng = random.Random(seed)
    for _ in range(count):
        text, values = random_text(rng, 3), []
        for _ in range(12):
            sizes = {name: rng.choice([0, 0, 1, 1, 2, 3, 5, 8, 31]) for name in NAMES}
            try:
                values.append((sizes, eval(text, {}, sizes)))
            except ZeroDivisionError:
                continue
        if values:
            yield text, Expr.parse(text), values


def test_normalising_and_printing_keep_the_value():
    for text, expr, values in samples(0, 500):
        again = Expr.parse(str(expr))
        for sizes, value in values:
            assert expr.evaluate(sizes) == eval(str(expr), {}, sizes) == again.evaluate(sizes) == value, text
            assert expr.substitute(sizes).constant == value, text


def test_printed_text_reads_back_as_the_same_expression():
    for text, expr, _ in samples(1, 500):
        assert Expr.parse(str(expr)) == expr, text


def test_predicates_never_claim_too_much():
    proved = 0
    for text, expr, values in samples(2, 500):
        low, high = expr.bounds()
        proved += expr.is_known_nonnegative() and expr.constant is None
        for _, value in values:
            assert low <= value <= high, text
            assert not (expr.is_known_nonnegative() and value < 0), text
            assert not (expr.is_known_not_one() and value == 1), text
            assert not (expr.is_known_not_negative_one() and value == -1), text
    assert proved > 100


def test_the_laws_of_arithmetic_give_one_form():
    exprs = [expr for _, expr, _ in samples(3, 240)]
    for x, y, z in zip(exprs[::3], exprs[1::3], exprs[2::3], strict=False):
        assert x * (y + z) == z * x + x * y
        assert hash((x + y) - z) == hash(x - (z - y))
        assert (x * 6 + y) // 3 == y // 3 + 2 * x
        assert x // 4 * 4 + x % 4 == x
        assert extremum("max", [x, y]) == extremum("max", [y, x])
        assert y.constant == 0 or (x * y) // y == x


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("b*a + a*b", "2*a*b"),
        ("(a*b*768) // (b*12*64)", "a"),
        ("(2*a*a + a - 1) // (a + 1)", "2*a - 1"),
        ("(a*b*10) // (b*4)", "(a//2) + 2*a"),
        ("((a + 1)//2 + 1)//2", "(a + 3)//4"),
        ("-(-a // 4)", "(a + 3)//4"),
        ("(a + (7 - a % 7) % 7) % 7", "0"),
        ("max(a - 1, 0) + 1", "max(a, 1)"),
        ("min(a, a + b, min(512, a))", "min(a, 512)"),
        ("max(a // 2, a)", "a"),
        ("min(a % 4, 3)", "a - 4*(a//4)"),
    ],
)
def test_normal_forms(text, normal):
    assert str(Expr.parse(text)) == normal


def test_predicates():
    a = Expr.of(Symbol(None, "shape", 0, "a"))
    assert a.singleton().name == "a" and (a + 1).singleton() is None
    assert (a - a + 3).is_constant(3) and not a.is_constant(0)
    assert not a.is_known_not_one() and (2 * a).is_known_not_one() and (a + 2).is_known_not_one()
    assert a.is_known_not_negative_one() and not (a - 1).is_known_not_negative_one()


def test_zero_broadcast_against_one_is_zero():
    joined = broadcast_of(map(Expr.parse, "ab"))
    assert [joined.evaluate({"a": a, "b": b}) for a, b in [(0, 1), (1, 0), (1, 5), (4, 4)]] == [0, 0, 5, 4]


@pytest.mark.parametrize(
    "text", ["", "a ** 2", "a / 2", "1.5", "f(a, b)", "a.b", "min(a)", "1 // 0", "(" * 999]
)
def test_parse_refuses_everything_else(text):
    with pytest.raises(ValueError, match="not an expression"):
        Expr.parse(text)


def test_expressions_import_nothing_heavy():
    code = "import sys; from passes.shapes import Expr, Facts; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
