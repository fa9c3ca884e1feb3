"""Matrix products, and the layers that are made of them."""

import itertools

import numpy as np

from tests.sweep.case import Case
from tests.sweep.cases.reductions import LONG, far_from_zero
from tests.sweep.cases.windows import written
from tests.sweep.values import BOOL, F16, F32, F64, I32, I64, NUMBERS, ints, normal, with_specials


def cases():
    for family in (_matrices, _einsums, _recurrent, _attention):
        yield from family()


def _matrices():
    for dtype in NUMBERS:
        x = with_specials(normal(5, 7, dtype=dtype))
        if dtype in (I32, I64):
            x.append(normal(5, 7, dtype=dtype, mean=2**22 if dtype == I32 else 2**52, spread=999))
        yield Case("y = MatMul(x, w)", {"x": x}, {"w": normal(7, 3, dtype=dtype)}, cancels=True)
    for left, right in (
        *(((7,), (7,)), ((7,), (7, 3)), ((5, 7), (7,)), ((2, 5, 7), (7,)), ((7,), (2, 7, 3))),
        *(((2, 1, 5, 7), (3, 7, 4)), ((5, 7), (2, 7, 4)), ((2, 0), (0, 3))),
    ):
        for dynamic in (False, True):
            yield Case("y = MatMul(x, w)", {"x": normal(*left), "w": normal(*right)}, {}, dynamic, floor=4)
    yield Case("y = MatMul(x, x)", {"x": normal(6, 6)}, cancels=True)
    for dtype, length in ((F32, 1024), (F32, 16384), (F32, LONG), (F16, 4096)):
        w = np.full((length, 3), 1 / length, dtype)
        yield Case("y = MatMul(x, w)", {"x": far_from_zero(2, length, dtype=dtype)}, {"w": w})
    for number, bias in enumerate(((), (3,), (5, 1), (1, 3), (5, 3), (1,), None)):
        flags = {"transA": number % 2, "transB": number // 2 % 2}
        factors = {"alpha": (1.0, 0.5, -2.0)[number % 3], "beta": (0.3, 1.0, 0.0, 2.0)[number % 4]}
        dtype = {4: F64, 5: F16}.get(number, F32)
        feeds = {
            "x": normal(*(5, 7)[:: -1 if flags["transA"] else 1], dtype=dtype),
            "w": normal(*(7, 3)[:: -1 if flags["transB"] else 1], dtype=dtype),
        }
        if bias is not None:
            feeds["c"] = with_specials(normal(*bias, dtype=dtype))
        yield Case(f"y = Gemm{written(flags | factors)}({', '.join(feeds)})", feeds, cancels=True)
    nodes = "y = com.microsoft.FusedMatMul<transA = 1, alpha = 0.5>(x, x)"
    yield Case(nodes, {"x": normal(2, 3, 4)}, cancels=True)
    for size in (1, 2, 4):
        x = [
            normal(3, size, size),
            np.zeros((3, size, size), F32),
            np.tile(np.eye(size, dtype=F32)[::-1], (3, 1, 1)),
        ]
        yield Case("y = Det(x)", {"x": x}, floor=1)


def _einsums():
    sizes = dict(zip("ijkb.", (3, 4, 5, 2, 6), strict=True))
    for equation in (
        *(
            "ij->ji",
            "ij->",
            "ii->i",
            "ii",
            "ij,jk",
            "ji,kj",
            "bij,bkj->bik",
            "i,j->ij",
            "ij,ij->i",
            "ij,k->i",
        ),
        *("...ij,...jk->...ik", "ij,jk,kb->bi", "bii,ij->bj", "...j->..."),
    ):
        terms = equation.partition("->")[0].replace("...", ".").split(",")
        feeds = {f"x{n}": normal(*map(sizes.get, term), seed=n) for n, term in enumerate(terms)}
        yield Case(f'y = Einsum<equation = "{equation}">({", ".join(feeds)})', feeds, floor=4)
    feeds = {"x": normal(3, 4, dtype=I64, mean=2**50, spread=999), "w": normal(4, 2, dtype=I64)}
    yield Case('y = Einsum<equation = "ij,jk->ik">(x, w)', feeds)
    feeds = {"x": normal(2, 3, 4), "w": normal(1, 4, 5)}
    yield Case('y = Einsum<equation = "bij,bjk->bik">(x, w)', feeds, dynamic=True, floor=4)
    yield Case('y = Einsum<equation = "ij->i">(x)', {"x": far_from_zero(2, LONG)})


def _recurrent():
    for (op, gates), form in itertools.product(
        {"RNN": 1, "GRU": 3, "LSTM": 4}.items(),
        (
            *("plain", "reverse", "bidirectional", "lengths", "clip", "activations", "own attribute"),
            "peepholes",
        ),
    ):
        sides = 2 if form == "bidirectional" else 1
        attributes = {"hidden_size": 3}
        weights = {"w": normal(sides, gates * 3, 5), "r": normal(sides, gates * 3, 3, spread=0.5)}
        weights |= {"b": normal(sides, gates * 6), "h": normal(sides, 2, 3), "p": normal(sides, 9)}
        feeds, operands = {"x": [normal(4, 2, 5), normal(4, 2, 5, spread=100)]}, 'x, w, r, b, "", h'
        if form in ("reverse", "bidirectional"):
            attributes["direction"] = form
        elif form == "lengths":
            feeds["n"], operands = np.array([4, 2], I32), "x, w, r, b, n"
        elif form == "clip":
            attributes["clip"] = 0.5
        elif form == "activations":
            attributes["activations"] = {"RNN": ["Relu"], "GRU": ["Tanh", "Sigmoid"]}.get(
                op, ["Sigmoid", "Sigmoid", "Relu"]
            )
        elif form == "own attribute" and op != "RNN":
            attributes["linear_before_reset" if op == "GRU" else "input_forget"] = 1
        elif form == "peepholes" and op == "LSTM":
            operands += ", h, p"
        elif form != "plain":
            continue
        outputs = "y, y1, y2" if op == "LSTM" else "y, y1"
        yield Case(f"{outputs} = {op}{written(attributes)}({operands})", feeds, weights, floor=10)


def _attention():
    feeds = {
        "q": [normal(2, 4, 3, 8), normal(2, 4, 3, 8, spread=20)],
        "k": normal(2, 2, 5, 8),
        "v": normal(2, 2, 5, 8, seed=1),
    }
    hiding_a_row = normal(3, 5, dtype=BOOL) & (np.arange(3) != 1)[:, None]
    for how, mask in (
        ("", {}),
        ("<is_causal = 1>", {}),
        ("<softcap = 2.0, scale = 0.5>", {"m": normal(3, 5)}),
        ("", {"m": hiding_a_row}),
    ):
        yield Case(f"y = Attention{how}({', '.join(feeds | mask)})", feeds | mask, opset=23, floor=4)
    for how in ("", "<interleaved = 1>"):
        tables = {"c": normal(9, 4), "s": normal(9, 4, seed=1)}
        rotated = {"x": feeds["q"], "p": ints(0, 8, 3, 1, 1, 2).reshape(2, 3)}
        yield Case(f"y = RotaryEmbedding{how}(x, c, s, p)", rotated, tables, opset=23, cancels=True)
