"""Every model that onnxruntime loads gives a bundle: by clusters if the passes can handle it, else whole."""

import numpy as np
import onnx
import onnx.parser
import pytest

import farm
from farm.cli.summary import build_summary
from tests.harness.building import parse

X = np.arange(4, dtype=np.float32)
FOREIGN = """g (float[4] x) => (float[{declared}] y, int64[?] rank) <int32 axis={{0}}, int64[1] flat={{4}}, {stated}> {{
  a = com.microsoft.ExpandDims(x, axis)
  f = Cast<to=1>(a)
  r = Reshape(f, flat)
  t = Tanh(r)
  y = Add(a, t)
  s = Shape(a)
  rank = Shape(s)
}}"""
GREEDY = """g (int32[1,2] ids) => (int32[?,?] out) <int32[1] most={5}> {
  out = com.microsoft.GreedySearch(ids, most) <eos_token_id=9, pad_token_id=9, model_type=0, decoder = d (
      int32[b,s] input_ids, int32[b,s] position_ids, int32[b,t] attention_mask, float[2,b,1,p,1] past_0
    ) => (float[b,s,3] logits, float[2,b,1,q,1] present_0) <float[3,3] table={0,1,0, 0,0,1, 1,0,0}> {
    logits = Gather(table, input_ids)
    present_0 = Identity(past_0)
  }>
}"""


def is_last_resort(built):
    return any("all of variant" in warning for warning in built.warnings)


def test_a_function_of_an_older_opset_is_read_in_the_models_as_onnxruntime_reads_it(lab):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17, "local" : 1]>
        g (float[4] x, float[2,2,3] t) => (float[4] y, float[2,2,3] z) { y = local.Twice(x) z = local.Soft(t) }
        <domain: "local", opset_import: ["" : 15]> Twice (a) => (b) { b = Add(a, a) }
        <domain: "local", opset_import: ["" : 11]> Soft (a) => (b) { b = Softmax(a) }""")
    built = lab.build(model)
    assert built.fallback_ops == []
    built.assert_agrees({"x": X, "t": np.arange(12, dtype=np.float32).reshape(2, 2, 3)})


@pytest.mark.parametrize("stated", ["float unused={0}", "float[4] a"], ids=["undeclared", "declared wrongly"])
def test_onnxruntime_says_what_its_own_op_returns(lab, stated):
    built = lab.build(parse(FOREIGN.format(declared="?,?", stated=stated), 17, com_microsoft=1))
    assert built.fallback_ops == ["Add", "ExpandDims"]
    built.assert_agrees({"x": X})


def test_a_foreign_ops_body_keeps_the_names_of_its_inputs_and_outputs(lab):
    built = lab.build(parse(GREEDY, 17, com_microsoft=1))
    assert not is_last_resort(built)
    assert built.run(ids=np.array([[1, 2]], np.int32))[0].tolist() == [[1, 2, 0, 1, 2]]


def awkward_model():
    """With names that a bundle reserves, a default, a sequence, and weights in the graph, a body and a function."""
    weights = ", ".join(f"{number}.25" for number in range(1000, 1080))
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17, "local" : 1]>
        g (float[n,80] x1, bool c, float[1] x0) => (float[n,80] y, seq(float[n,80]) p1, bool c)
            <float[80] w={{{weights}}}, float[1] x0={{3}}> {{
          p0 = Mul(x1, w)
          y = If(c) <then_branch = t () => (float[n,80] x2) <float[80] v={{{weights}}}> {{ x2 = Sub(p0, v) }},
                     else_branch = e () => (float[n,80] x2) {{ x2 = local.Shift(p0, x0) }}>
          p1 = SequenceConstruct(y, x1)
        }}
        <domain: "local", opset_import: ["" : 17]>
        Shift (a, b) => (r) {{ k = Constant<value=float[80] {{{weights}}}>() s = Add(a, k) r = Add(s, b) }}""")
    return model, np.float32(1042.25).tobytes()


@pytest.mark.parametrize(
    "broken", ["preparing.prepare.fold_shapes", "cutting.cut.main_region", "merging.merge.Wiring"]
)
def test_a_pass_that_fails_leaves_the_whole_model_to_onnxruntime_and_nothing_in_the_cache(
    lab, monkeypatch, broken
):
    model, weight = awkward_model()
    with monkeypatch.context() as patch:
        patch.setattr(f"workers.planning.{broken}", lambda *arguments: {}["planted"])
        built = lab.build(model, dims={"n": 2}, fuel=0)
        assert not lab.build(model, fallback=False, fuel=0).report.ok
    (warning,) = built.warnings
    assert is_last_resort(built)
    assert "KeyError: 'planted'" in warning
    assert [each.op for each in built.variant.fallbacks] == ["Mul", "If", "SequenceConstruct"]
    assert all("planted" in each.reason for each in built.variant.fallbacks)
    x = np.arange(160, dtype=np.float32).reshape(2, 80)
    feeds = [{"x1": x, "c": np.array(taken)} for taken in (True, False)]
    built.assert_agrees(*feeds, {**feeds[1], "x0": X[1:2]})
    with pytest.raises(farm.InputError):
        built.run(x1=x[:1], c=np.array(True))
    assert not any(weight in path.read_bytes() for path in lab.cache.rglob("*") if path.is_file())
    assert not is_last_resort(lab.build(model, dims={"n": 2}, fuel=0))


def test_the_last_resort_still_refuses_a_wrong_dim_and_what_onnxruntime_refuses(lab, monkeypatch):
    with pytest.raises(farm.UsageError, match="not a valid model"):
        lab.build("g (float[4] x) => (float[4] y) { y = Add(x, nowhere) }")
    monkeypatch.setattr("workers.planning.loading.load.upgrade_opset", lambda model: 1 / 0)
    with pytest.raises(farm.UsageError, match='has no dim "m"'):
        lab.build("g (float[n] x) => (float[n] y) { y = Neg(x) }", dims={"m": 1})


@pytest.mark.parametrize("dims", [{"batch": 2**62}, {"batch": 2**30, "length": 2**20}])
def test_an_impossible_size_is_refused_by_name(lab, dims):
    with pytest.raises(farm.UsageError, match=f"batch={dims['batch']} is too large"):
        lab.build("g (float[batch,length] x) => (float[batch,length] y) { y = Tanh(x) }", dims=dims)


def test_a_variant_that_mostly_falls_back_is_a_warning_that_names_the_cause_even_when_cached(lab):
    path = lab.save("""g (float[n] x) => (float[?] y) {
        a = Neg(x) b = Neg(a) u = Unique(b) c = Neg(u) y = Abs(c) }""")
    for _ in range(2):
        built = lab.build(path, min_cluster_size=4)
        (warning,) = built.warnings
        assert "5 of 5 nodes run on onnxruntime, because of Unique (" in warning
    lines = [line.strip() for line in build_summary(built.report, lab.output)]
    assert lines[2].startswith("on onnxruntime: 1 Unique")
    assert lines[3] == "and with them: 3 Neg, 1 Abs"


@pytest.mark.parametrize("dims", [("?", "?", "?"), ("n", "m", "k"), ("n", "n", "3")])
def test_dims_that_are_unnamed_or_named_apart_are_compiled_as_equal_and_guarded(lab, monkeypatch, dims):
    text = (
        "g (float[{},4] a, float[{},4] b, float[{},4] c) => (float[?,4] y) {{ s = Add(a, b) y = Mul(s, c) }}"
    )
    built = lab.build(text.format(*dims))
    assert built.fallback_ops == []

    def feeds(*lengths):
        return {
            name: np.arange(4 * n, dtype=np.float32).reshape(n, 4)
            for name, n in zip("abc", lengths, strict=True)
        }

    broadcasting = [(1, 1, 3)] if dims[0] == dims[1] == "n" else [(1, 3, 3), (3, 1, 3), (3, 3, 1), (1, 0, 1)]
    built.assert_agrees(*(feeds(*lengths) for lengths in broadcasting))
    with pytest.raises(farm.InputError, match="cannot take"):
        built.run(**feeds(2, 2, 3))
    monkeypatch.delattr("farm_runtime.serving.fallback.FallbackRunner.run")
    built.assert_agrees(feeds(3, 3, 3))


def test_a_size_past_what_its_float_holds_is_refused_and_not_miscounted(lab):
    built = lab.build(
        "g (uint8[n] x) => (int64[1] y) <float[1] two={2}> { r = Resize(x, , two) y = Shape(r) }", fuel=0
    )
    built.assert_agrees({"x": np.zeros(5, np.uint8)})
    with pytest.raises(farm.InputError, match="n=16777217"):
        built.run(x=np.zeros(2**24 + 1, np.uint8))


def test_a_size_times_a_double_is_rounded_as_onnxruntime_rounds_it(lab):
    built = lab.build("""g (float[n] x) => (float[?] y) <double f={0.7}, int64[1] zero={0}> {
        s = Shape(x) d = Cast<to=11>(s) m = Mul(d, f) k = Cast<to=7>(m) y = Slice(x, zero, k) }""")
    assert built.run(x=np.zeros(90, np.float32))[0].shape == (62,)


def test_a_dim_that_the_data_may_make_1_still_broadcasts(lab):
    built = lab.build("""g (float[7] x, int64[1] end, float[5] w) => (float[5] y) <int64[1] start={0}> {
        s = Slice(x, start, end)  t = Tanh(s)  y = Add(t, w) }""")
    assert built.fallback_ops == ["Add"]
    feeds = {"x": np.arange(1, 8, dtype=np.float32), "w": np.ones(5, np.float32)}
    built.assert_agrees(*({**feeds, "end": np.array([end])} for end in (1, 5)))


def test_a_dim_that_the_data_may_make_0_can_be_expanded(lab):
    built = lab.build("""g (float[7] x, int64[1] end) => (float[2,?] y) <int64[1] start={0}, int64[2] to={2,1}> {
        s = Slice(x, start, end)  t = Tanh(s)  y = Expand(t, to) }""")
    assert built.fallback_ops == []
    built.assert_agrees(*({"x": np.arange(7, dtype=np.float32), "end": np.array([end])} for end in (0, 1, 5)))
