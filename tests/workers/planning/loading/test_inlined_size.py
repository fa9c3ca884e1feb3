"""The limits on a model hold for it as it will be once its functions are inlined."""

import onnx
import pytest

from farm.model.skeleton import read_skeleton
from farm.model.source import Source
from farm_runtime.errors import UsageError
from tests.harness.building import parse
from workers.planning.loading import inlined_size, parsing

HEAD = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'


def branching(body):
    return f"y = If(x) <then_branch = t () => (z) {{ {body} }}, else_branch = e () => (z) {{ z = Not(x) }}>"


def chain(depth, body, leaf="y = Not(x)", signature="", call=""):
    """`body` calls the function before its own as CALLEE."""
    functions = [leaf, *(body.replace("CALLEE", f"local.f{n}") for n in range(depth))]
    text = "\n".join(f"{HEAD} f{n}{signature}(x) => (y) {{ {each} }}" for n, each in enumerate(functions))
    return parse(f"g (bool x) => (bool y) {{ y = local.f{depth}{call}(x) }} {text}", local=1)


def parsed(model, folder):
    onnx.save(model, folder / "m.onnx")
    return parsing.parse(read_skeleton(Source.find(str(folder / "m.onnx"))))


TWICE = "a = CALLEE(x)\n y = CALLEE(a)"
BOTH_BRANCHES = "y = If(x) <then_branch: graph = @b, else_branch: graph = @b>"
REFUSED = {
    "each calls the one before twice": (chain(21, TWICE), "more than 1,000,000 nodes"),
    "and far deeper": (chain(500, TWICE), "more than 1,000,000 nodes"),
    "within a body": (chain(21, branching("a = CALLEE(x)\n z = CALLEE(a)")), "more than 1,000,000 nodes"),
    "a body that is passed on doubled": (
        chain(
            21,
            f"y = CALLEE<b = d () => (y) {{ {BOTH_BRANCHES} }}>(x)",
            BOTH_BRANCHES,
            signature="<b>",
            call="<b = d () => (z) { z = Not(x) }>",
        ),
        "more than 1,000,000 nodes",
    ),
    "bodies nested through calls": (chain(25, branching("z = CALLEE(x)")), "nested more than 24 deep"),
    "recursion": (chain(2, "y = CALLEE(x)", leaf="y = local.f2(x)"), "calls itself"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_model_that_would_grow_past_a_limit_is_refused_before_it_does(tmp_path, kind):
    model, message = REFUSED[kind]
    with pytest.raises(UsageError, match=message):
        parsed(model, tmp_path)


def test_a_model_at_the_limits_is_taken(tmp_path, monkeypatch):
    assert parsed(chain(24, branching("z = CALLEE(x)")), tmp_path).functions
    assert parsed(chain(3000, "y = CALLEE(x)"), tmp_path).functions
    monkeypatch.setattr(inlined_size, "MAX_NODES", 8 + 15)  # Its leaves and its calls.
    assert parsed(chain(3, TWICE), tmp_path).functions
    monkeypatch.setattr(inlined_size, "MAX_NODES", 8 + 14)
    with pytest.raises(UsageError, match="more than 22 nodes"):
        parsed(chain(3, TWICE), tmp_path)


def test_a_function_that_is_never_called_costs_nothing(tmp_path):
    model = chain(40, TWICE)
    model.graph.node[0].op_type = "f1"
    assert parsed(model, tmp_path).functions
