"""A shard passes only if each of its paths has reached a result. Each graph hides a Sin that is compiled as Cos."""

import pytest

from tests.harness.building import parse
from tests.workers.check.impostors import Compiler, becomes, outcome, shard_of
from workers.check.checker import Checker
from workers.host.isolation import Sandbox
from workers.inference import open_shard
from workers.messages.requests import Limits
from workers.messages.results import Failure


def branch(condition, result="y", then="Sin(x)", other="Neg(x)"):
    return f"""{result} = If({condition}) <
        then_branch = t () => (float[?] {result}_t) {{ {result}_t = {then} }},
        else_branch = e () => (float[?] {result}_e) {{ {result}_e = {other} }}>"""


def loop(turns, going, step="next = Sin(state)"):
    return f"""y = Loop({turns}, {going}, x) <
        body = b (int64 i, bool on, float[?] state) => (bool more, float[?] next) {{
        more = Identity(on)  {step} }}>"""


RARE = "sq = Mul(n, n)  rare = Equal(sq, k)"
"""Nothing works out that n must be 1000."""
HEAD = "g (float[N] x, int64 n) => (float[?] y) <int64 k = {1000000}, int64 zero = {0}, float low = {-1e30}>"
SIZE = "size = Size(x)"

REACHED_BY_INPUTS = {
    "a constant": f"hit = Equal(n, k)  {branch('hit')}",
    "a constant behind arithmetic": f"""seven = Constant<value_int = 7>()  m = Sub(seven, n)  hit = Equal(m, k)
        {branch("hit")}""",
    "the else branch": f"hit = Less(n, k)  {branch('hit', then='Neg(x)', other='Sin(x)')}",
    "a size": f"{SIZE}  top = Constant<value_int = 300>()  hit = Greater(size, top)  {branch('hit')}",
    "one size alone": f"{SIZE}  top = Constant<value_int = 77>()  hit = Equal(size, top)  {branch('hit')}",
    "a mean": f"""m = ReduceMean<keepdims = 0>(x)  top = Constant<value_float = 500.0>()  hit = Greater(m, top)
        {branch("hit")}""",
    "an operand of Where": "hit = Equal(n, k)  s = Sin(x)  y = Where(hit, s, x)",
    "an operand of Where, by position": f"""{SIZE}  one = Constant<value_int = 1>()  at = Range(zero, size, one)
        top = Constant<value_int = 100>()  hit = Less(at, top)  s = Sin(x)  y = Where(hit, x, s)""",
    "a loop that seldom starts": f"hit = Equal(n, k)  two = Constant<value_int = 2>()  {loop('two', 'hit')}",
}
REACHED_BY_FORCE = {
    "a branch": f"{RARE}  {branch('rare')}",
    "an operand of Where": f"{RARE}  s = Sin(x)  y = Where(rare, s, x)",
    "a size too large to try": f"{SIZE}  huge = Mul(k, k)  hit = Greater(size, huge)  {branch('hit')}",
    "a branch in a branch": f"""{RARE}  usual = Not(rare)  y = If(rare) <
        then_branch = t () => (float[?] inner) {{ {branch("usual", "inner")} }},
        else_branch = e () => (float[?] plain) {{ plain = Neg(x) }}>""",
    "a Where in a loop": f"""{RARE}  two = Constant<value_int = 2>()  go = Constant<value = bool {{1}}>()
        {loop("two", "go", "s = Sin(state)  d = Neg(state)  next = Where(rare, s, d)")}""",
    "a loop that never starts": f"{RARE}  two = Constant<value_int = 2>()  {loop('two', 'rare')}",
    "a loop of no turns": f"""{RARE}  turns = Cast<to = 7>(rare)  go = Constant<value = bool {{1}}>()
        {loop("turns", "go")}""",
    "a Where in a scan": f"""{RARE}  y = Scan(x) <num_scan_inputs = 1, body = b (float item) => (float out) {{
        s = Sin(item)  out = Where(rare, s, item) }}>""",
    "a branch that runs, but whose result is dropped": f"""{RARE}  often = Greater(n, zero)  {branch("often", "b")}
        keep = Cast<to = 1>(rare)  y = Mul(b, keep)""",
    "an operand that is chosen, but then clamped away": """often = Greater(n, zero)  s = Sin(x)
        w = Where(often, s, x)  y = Min(w, low)""",
}


@pytest.mark.parametrize(
    ("nodes", "probes"),
    [
        pytest.param(nodes, probes, id=f"{name}, {probes} probes")
        for probes, cases in enumerate((REACHED_BY_INPUTS, REACHED_BY_FORCE))
        for name, nodes in cases.items()
    ],
)
def test_a_fault_on_a_rare_path_is_found_and_only_a_path_that_no_input_takes_costs_a_compile(nodes, probes):
    model, right = f"{HEAD} {{ {nodes} }}", Compiler()
    assert outcome(Compiler("Sin", becomes("Cos")).verdict(model)) == "mismatch"
    assert (outcome(right.verdict(model)), right.probes) == ("passed", probes)


def test_paths_are_seen_in_an_opset_for_which_onnxruntime_has_no_random_ops():
    model, compiler = parse(f"{HEAD} {{ {REACHED_BY_INPUTS['a constant']} }}", opset=23), Compiler()
    assert (outcome(compiler.verdict(model)), compiler.probes) == ("passed", 0)


def test_a_rare_branch_is_tried_at_odd_and_even_sizes():
    def pads_before(node, _):
        for attribute in node.attribute:
            if attribute.name == "auto_pad":
                attribute.s = b"SAME_LOWER"

    model = """g (float[1,1,H,W] x, int64 rate) => (float[1,1,A,B] y) <int64 k = {16000}> {
        hit = Equal(rate, k)
        y = If(hit) <
            then_branch = t () => (float[1,1,A,B] a) {
                a = MaxPool<auto_pad = "SAME_UPPER", strides = [2, 2], kernel_shape = [3, 3]>(x) },
            else_branch = e () => (float[1,1,A,B] b) { b = MaxPool<strides = [2, 2], kernel_shape = [1, 1]>(x) }> }"""
    assert outcome(Compiler("MaxPool", pads_before).verdict(model)) == "mismatch"


def test_a_path_that_even_a_probe_cannot_show_is_named():
    never = "s = Sin(x)  w = Where(often, s, x)  inner = Min(w, low)"
    model = f"""{HEAD} {{ often = Greater(n, zero)  y = If(often) <
        then_branch = t () => (float[?] inner) {{ {never} }}, else_branch = e () => (float[?] b) {{ b = Neg(x) }}> }}"""
    verdict = Compiler("Sin", becomes("Cos")).verdict(model)
    assert outcome(verdict) == "partly checked"
    assert [(path.node, path.what) for path in verdict.unseen] == [
        (1, "the first operand of Where, inside a body"),
        (1, "the second operand of Where, inside a body"),
    ]


@pytest.mark.parametrize(("kind", "expected"), [("refused", "partly checked"), ("timed_out", "timed_out")])
def test_a_probe_that_does_not_compile_is_remembered_only_if_that_would_recur(kind, expected):
    compiler = Compiler()
    compiler.build_probe = lambda _: Failure(kind=kind, message="")
    assert outcome(compiler.verdict(f"{HEAD} {{ {REACHED_BY_FORCE['a branch']} }}")) == expected


@pytest.mark.parametrize(
    "model",
    [
        """g (float[N] x) => (float[N] y) <float one = {1}> {
            e = Exp(one)  always = Less(one, e)  s = Sin(x)  c = Cos(x)  y = Where(always, s, c) }""",
        """g (float[1,4] x) => (float[1,4] y) <int64 zero = {0}, int64 one = {1}, int64 four = {4}> {
            at = Range(zero, four, one)  always = Less(at, four)  s = Sin(x)  c = Cos(x)  y = Where(always, s, c) }""",
        f"{HEAD} {{ {RARE}  s = Sin(x)  y = Where(rare, low, s) }}",
    ],
    ids=[
        "a condition that is the same in every call",
        "a condition that becomes a weight",
        "a constant operand",
    ],
)
def test_what_holds_no_code_that_could_run_needs_no_probe(model):
    compiler = Compiler()
    assert (outcome(compiler.verdict(model)), compiler.probes) == ("passed", 0)


SAFE_SOFTMAX = {
    "an added mask": "(float[2,4,4] s, float[4,4] mask) => (float[2,4,4] y) { t = Add(s, mask)",
    "a condition": """(float[4,4] s, bool[4,4] keep) => (float[4,4] y) {
        low = Constant<value_float = -inf>()  t = Where(keep, s, low)""",
    "a mask made of weights": """(float[4,4] s, bool[4,4] keep) => (float[4,4] y)
        <float[1] on = {0}, float[1] off = {0}> {
        mask = Where(keep, on, off)  t = Add(s, mask)""",
}


@pytest.mark.parametrize("mask", SAFE_SOFTMAX)
def test_a_test_for_nan_meets_a_row_that_is_masked_whole(mask):
    model = f"""g {SAFE_SOFTMAX[mask]}  p = Softmax(t)  fine = Equal(p, p)
        zero = Constant<value_float = 0.0>()  y = Where(fine, p, zero) }}"""

    def always_true(node, nodes):
        return nodes.op("Constant", value_int=1) and nodes.op(
            "Cast", nodes[0].output[0], to=9, into=node.output[0]
        )

    right = Compiler()
    assert outcome(Compiler("Equal", always_true).verdict(model)) == "mismatch"
    assert (outcome(right.verdict(model)), right.probes) == ("passed", 0)


def test_a_loop_that_ends_on_its_values_still_ends_when_they_are_disturbed():
    model = """g (float x) => (float y) <float top = {100}, bool go = {1}> {
        y = Loop("", go, x) <body = b (int64 i, bool on, float state) => (bool more, float next) {
            step = Constant<value_float = 30.0>()  low = Less(state, top)  sum = Add(state, step)
            next = Where(low, sum, state)  more = Less(next, top) }> }"""
    assert outcome(Compiler().verdict(model)) == "passed"


@pytest.mark.parametrize("where", ["load", "trials"])
def test_an_exception_of_the_farms_own_is_no_verdict(where, monkeypatch):
    def broken(*_):
        raise ValueError("a bug")

    shard = shard_of("g (float[8] x) => (float[8] y) { y = Neg(x) }")
    if where == "trials":
        monkeypatch.setattr("workers.check.drawing.trials.find_landmarks", broken)
    load = broken if where == "load" else Compiler().build(shard)
    failure = Checker(shard, *open_shard(shard), load, 1).verdict(Sandbox(Limits())).failure
    assert (failure.kind, failure.is_verdict) == ("internal", False)
    assert "a bug" in failure.message
