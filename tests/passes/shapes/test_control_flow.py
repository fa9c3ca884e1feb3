import onnx_ir as ir

from passes.shapes import ShapeAnalysis
from tests.passes.shapes.oracle import check_claims, named, observe, parse, random_feeds, shape_of

LOOP = """g (float[n, 2] x) => (float[] kept) <int64 trips = {3}> {
    kept, grown, rows, found = Loop (trips, , x, x) <body = body (int64 i, bool go, float[] a, float[] b)
            => (bool more, float[] a2, float[] b2, float[] row, int64[] index) {
        more = Identity (go)
        a2 = Add (a, x)
        b2 = Concat <axis = 0> (b, x)
        row = Neg (a)
        index = NonZero (x)
    }> }"""


def check(model):
    for observed in observe(
        model, [random_feeds(model, {"n": n}, seed) for n in (1, 3) for seed in range(3)]
    ):
        check_claims(model, observed)


def test_a_loop_keeps_only_the_dims_that_no_iteration_changes():
    model = parse(LOOP)
    analysis = ShapeAnalysis(model)
    assert shape_of(model, "kept", analysis) == "n, 2"
    assert shape_of(model, "rows", analysis) == "3, n, 2"
    length, width = analysis.shape(named(model, "grown"))
    assert length.singleton().source is named(model, "grown") and width.is_constant(2)
    assert analysis.shape(named(model, "found"))[2].singleton().source is named(model, "found")


def test_a_body_can_be_asked_about_first():
    model = parse(LOOP)
    assert shape_of(model, "row") == "n, 2"
    assert shape_of(model, "b2") == "b_dim0 + n, 2"


def test_scan():
    model = parse("""g (float[4] s, float[n, 4] x) => (float[] last) {
        last, all = Scan (s, x) <num_scan_inputs = 1, scan_output_axes = [1],
            body = body (float[4] a, float[4] row) => (float[4] b, float[4] c) {
                b = Add (a, row) c = Neg (b) }> }""")
    assert (shape_of(model, "last"), shape_of(model, "all")) == ("4", "4, n")
    check(model)


def test_an_if_knows_what_both_branches_agree_on():
    model = parse("""g (float[n, 2] x, bool c) => (float[] y) {
        y, z = If (c) <
            then_branch = t () => (float[] p, float[] p2) { p = Concat <axis = 1> (x, x) p2 = Neg (x) },
            else_branch = e () => (float[] q, float[] q2) {
                q = Neg (x) q2 = ReduceSum <keepdims = 0> (x) }> }""")
    assert shape_of(model, "y") == "n, u0"
    assert "different ranks" in shape_of(model, "z").reason


def test_a_branch_that_may_never_run_raises_nothing():
    model = parse("""g (float[3] x, float[4] w, bool c) => (float[] y) {
        y = If (c) <then_branch = t () => (float[] p) { p = Add (x, w) },
                    else_branch = e () => (float[] q) { q = Neg (x) }> }""")
    assert "do not broadcast" in shape_of(model, "p").reason
    assert ShapeAnalysis(model).dtype(named(model, "y")) == ir.DataType.FLOAT


def test_each_call_of_a_function_has_its_own_attributes_and_symbols():
    model = parse("""g (float[n, 2] x, float[n, 2] w) => (float[] a) {
        a, i = local.Twice <along = 0> (x)
        b, j = local.Twice <along = 1> (x)
        c, k = local.Twice <along = 1> (w) }
        <domain: "local", opset_import: ["" : 18]>
        Twice <along> (v) => (joined, found) {
            joined = Concat <axis: int = @along> (v, v)
            positive = Relu (v)
            found = NonZero (positive) }""")
    analysis = ShapeAnalysis(model)
    assert [shape_of(model, name, analysis) for name in "abc"] == ["2*n, 2", "n, 4", "n, 4"]
    assert shape_of(model, "j", analysis) != shape_of(model, "k", analysis)
    check(model)


def test_a_recursive_function_is_unknown():
    model = parse("""g (float[n] x) => (float[] y) { y = local.Again (x) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]> Again (v) => (w) { w = local.Again (v) }""")
    assert "calls itself" in shape_of(model, "y").reason
