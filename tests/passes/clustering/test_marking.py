import onnx_ir as ir
import pytest

from passes.clustering import ClusteringOptions, GraphError, clusters_of, explanation
from tests.passes.clustering.cutting import compiled, mark, name_of, parse, reasons

LOCAL = '"" : 18, "my" : 1'


def graph(body, outputs="y", inputs="float[2,2] x", extra="", opsets='"" : 18'):
    declared = ", ".join(f"float[2,2] {name}" for name in outputs.split())
    return parse(f"g ({inputs}) => ({declared}) {{ {body} }} {extra}", opsets)


def function(name, body):
    return f'<domain: "my", opset_import: [{LOCAL}]> {name} (p) => (q) {{ {body} }}'


def chain(length):
    return graph(" ".join(f"v{i + 1} = Relu(v{i})" for i in range(length)), f"v{length}", "float[2,2] v0")


def node_of(model, name):
    return next(node for node in model.graph if name_of(node) == name)


def test_uncompilable_nodes_part_a_chain():
    model = graph("a = Softsign(x) b = Relu(a) c = Relu(b) d = Softsign(c) e = Relu(d) y = Relu(e)")
    clusters = mark(model, min_cluster_size=2)
    assert compiled(clusters) == ["b c", "e y"]
    assert reasons(clusters) == {"a": "no Softsign here", "d": "no Softsign here"}
    assert [name_of(cluster.nodes[0]) for cluster in clusters] == ["a", "b", "d", "e"]


CONSTANT = "a = Constant<value = float[2,2] {1, 2, 3, 4}>() b = Softsign(a)"


def test_a_constant_does_not_count_towards_a_cluster():
    clusters = mark(graph(f"{CONSTANT} y = MatMul(a, b)"), min_cluster_size=2)
    assert compiled(clusters) == []
    assert "min_cluster_size" in reasons(clusters)["y"]


def test_a_relu_before_the_matmul_makes_a_cluster():
    assert compiled(mark(graph(f"{CONSTANT} r = Relu(a) y = MatMul(r, b)"), min_cluster_size=2)) == ["r y"]


def test_two_identities_give_no_cluster():
    assert compiled(mark(graph("a = Identity(x) y = Identity(a)"), min_cluster_size=2)) == []


def test_a_small_graph_with_no_fallback_compiles():
    assert compiled(mark(graph("y = Relu(x)"))) == ["y"]


def test_a_graph_without_nodes_has_no_clusters():
    assert mark(graph("", "x")) == []


def test_dead_nodes_get_no_mark():
    model = graph("dead = Softsign(x) y = Relu(x)")
    assert [name_of(node) for cluster in mark(model) for node in cluster.nodes] == ["y"]
    assert "no output" in explanation(node_of(model, "dead"))


def test_no_merge_goes_around_a_fallback():
    assert compiled(mark(graph("r = Relu(x) u = Softsign(r) y = Add(r, u)"), min_cluster_size=1)) == [
        "r",
        "y",
    ]


def test_a_small_cluster_falls_back_unless_it_borders_a_kept_one():
    around = "u = Softsign(r) y = Add(r, u)"
    assert compiled(mark(graph(f"r = Relu(x) {around}"), min_cluster_size=2)) == []
    assert compiled(mark(graph(f"n = Neg(x) r = Relu(n) {around}"), min_cluster_size=2)) == ["n r", "y"]


def test_a_captured_value_is_an_edge():
    model = graph(
        """r = Relu(x) u = Softsign(r)
        y = If(c) <then_branch = t () => (float[2,2] a) { a = Neg(r) },
                   else_branch = e () => (float[2,2] b) { b = Neg(u) }>""",
        inputs="float[2,2] x, bool c",
    )
    assert [name_of(c.nodes[0]) for c in mark(model, min_cluster_size=1)] == ["r", "u", "y"]


def test_control_flow_is_kept_however_small():
    model = graph(
        """u = Softsign(x)
        y = If(c) <then_branch = t () => (float[2,2] a) { a = Neg(u) },
                   else_branch = e () => (float[2,2] b) { b = Abs(u) }>""",
        inputs="float[2,2] x, bool c",
    )
    assert compiled(mark(model)) == ["y"]


def test_a_call_to_a_clean_function_joins_its_neighbours():
    model = graph("a = Relu(x) b = my.f(a) y = Relu(b)", extra=function("f", "q = Neg(p)"), opsets=LOCAL)
    knows_no_calls = lambda node: "unknown op" if node.domain else None  # noqa: E731
    assert compiled(mark(model, knows_no_calls, min_cluster_size=2)) == ["a b y"]


def test_the_reason_gives_the_path_to_the_culprit():
    branch = """c = Constant<value = bool {1}>()
        q = If(c) <then_branch = t () => (float[2,2] i) { i = my.inner(p) },
                   else_branch = e () => (float[2,2] j) { j = Neg(p) }>"""
    functions = function("outer", branch) + function("inner", "s = Softsign(p) q = Neg(s)")
    model = graph("a = Relu(x) b = my.outer(a) y = Relu(b)", extra=functions, opsets=LOCAL)
    clusters = mark(model, min_cluster_size=1)
    assert compiled(clusters) == ["a", "y"]
    assert reasons(clusters) == {"b": 'holds If "q" > inner "i" > Softsign "s": no Softsign here'}


def test_a_recursive_function_is_an_error():
    functions = function("f", "q = my.h(p)") + function("h", "q = my.f(p)")
    with pytest.raises(GraphError, match=r"calls itself: (f -> h -> f|h -> f -> h)"):
        mark(graph("y = my.f(x)", extra=functions, opsets=LOCAL))


@pytest.mark.parametrize("output", ["c", "x"], ids=["live", "dead"])
def test_a_cycle_is_an_error_that_shows_it(output):
    model = graph(f"a = Relu(x) b = Neg(a) c = Abs(b) y = Tanh({output})")
    node_of(model, "a").replace_input_with(0, node_of(model, "c").outputs[0])
    with pytest.raises(GraphError, match=r'Neg "b" -> Abs "c"') as error:
        mark(model)
    assert 'Relu "a" -> Neg "b"' in str(error.value)
    assert "Tanh" not in str(error.value)


@pytest.mark.parametrize(
    ("line", "is_random"),
    [
        ("y = RandomNormalLike(x)", True),
        ("y = Bernoulli(x)", True),
        ("y = Dropout(x)", False),
        ('t = Constant<value = bool {0}>() y = Dropout(x, "", t)', False),
        ('t = Constant<value = bool {1}>() y = Dropout(x, "", t)', True),
    ],
)
def test_random_ops_stay_outside(line, is_random):
    assert ("random" in reasons(mark(graph(line))).get("y", "")) == is_random


def test_size_joins_its_producer():
    model = graph(
        """a = Relu(x) n = Size(a) u = Softsign(a)
        f = Cast<to = 1>(n) y = Add(u, f)"""
    )
    clusters = mark(model, min_cluster_size=1)
    assert compiled(clusters) == ["a n", "f y"]


def test_private_shape_arithmetic_stays_with_its_consumer():
    model = graph("a = Relu(x) u = Softsign(a) s = Shape(a) t = Abs(s) y = Reshape(u, t)")
    assert compiled(mark(model, min_cluster_size=1)) == ["a", "s t y"]


def test_a_weights_preparation_stays_with_its_consumer():
    model = parse(
        """g (float[2,2] x) => (float[2,2] y) <float[2,2] w = {1, 2, 3, 4}> {
        t = Transpose(w) a = Relu(x) u = Softsign(a) y = MatMul(u, t) }"""
    )
    assert compiled(mark(model, min_cluster_size=1)) == ["a", "t y"]
    assert 'prepares an operand of MatMul "y"' in explanation(node_of(model, "t"))


def test_independent_clusters_share_one_compile():
    model = graph("a = Relu(x) b = Neg(x) u = Softsign(a) v = Softsign(b) y = Add(u, v)")
    assert compiled(mark(model, min_cluster_size=1)) == ["a b", "y"]


def test_scopes_never_join_and_unscoped_nodes_adopt_one():
    model = graph("a = Relu(x) b = Abs(a) c = Neg(b) y = Tanh(c)")
    clusters = mark(model, scopes={"first": ("Abs",), "second": ("Ne*",)})
    assert compiled(clusters) == ["a b", "c y"]
    assert 'scope "second"' in explanation(node_of(model, "y"))


def test_a_scope_is_split_around_an_outside_node():
    model = graph("a = Relu(x) u = Softsign(a) y = Relu(u)")
    assert compiled(mark(model, scopes={"all": ("*",)}, min_cluster_size=1)) == ["a", "y"]


def test_force_keeps_a_small_cluster_but_overrides_no_refusal():
    clusters = mark(graph("a = Relu(x) u = Softsign(a) y = Neg(u)"), force=("Neg", "Softsign"))
    assert compiled(clusters) == ["y"]


def test_patterns_match_names_too():
    model = graph("a = Relu(x) b = Relu(a) y = Relu(b)")
    node_of(model, "a").name, node_of(model, "y").name = "/block[0]/act", "/head/act"
    clusters = mark(model, opt_out=("/block[0]/act", "/head/*"), min_cluster_size=1)
    assert reasons(clusters) == {"a": "opted out", "y": "opted out"}


def test_marks_can_be_set_in_the_model():
    model = graph("a = Relu(x) b = Relu(a) c = Relu(b) d = Relu(c) y = Relu(d)")
    node_of(model, "a").metadata_props["farm.force"] = "true"
    node_of(model, "b").metadata_props["farm.opt_out"] = "true"
    node_of(model, "c").metadata_props.update({"farm.scope": "one", "farm.opt_out": "false"})
    node_of(model, "d").metadata_props["farm.scope"] = "two"
    assert compiled(mark(model)) == ["a", "c", "d y"]


def test_marks_survive_saving_and_marking_again_replaces_them():
    model = chain(3)
    assert compiled(mark(model, opt_out=("Relu",))) == []
    assert compiled(mark(model)) == ["v1 v2 v3"]
    assert compiled(clusters_of(ir.from_proto(ir.to_proto(model)))) == ["v1 v2 v3"]


def test_missing_or_cyclic_marks_are_errors():
    model = chain(3)
    with pytest.raises(GraphError, match="has no mark"):
        clusters_of(model)
    mark(model)
    node_of(model, "v2").metadata_props["farm.cluster"] = "other"
    with pytest.raises(GraphError, match="cycle of clusters"):
        clusters_of(model)


@pytest.mark.parametrize("fuel", [0, 1, 4, 6, 9])
def test_fuel_limits_how_many_nodes_are_marked(fuel):
    clusters = mark(chain(6), fuel=fuel, min_cluster_size=1)
    assert sum(len(c.nodes) for c in clusters if c.reason is None) == min(fuel, 6)
    assert all("fuel" in reason for reason in reasons(clusters).values())


@pytest.mark.parametrize(("length", "largest"), [(101, 100), (1000, 100), (7, 1), (7, 2)])
def test_a_large_cluster_is_split_evenly(length, largest):
    sizes = [len(c.nodes) for c in mark(chain(length), max_cluster_size=largest, find_repeats=False)]
    assert sum(sizes) == length
    assert largest / 2 <= min(sizes) <= max(sizes) <= largest


def test_splits_fall_on_the_residual_stream():
    blocks = (
        f"a{i} = Relu(v{i}) b{i} = Neg(a{i}) c{i} = Abs(b{i}) v{i + 1} = Add(v{i}, c{i})" for i in range(20)
    )
    clusters = mark(graph(" ".join(blocks), "v20", "float[2,2] v0"), max_cluster_size=18)
    assert len(clusters) > 4
    assert {cluster.nodes[-1].op_type for cluster in clusters} == {"Add"}


def test_splits_never_part_a_matmul_from_its_weight_bias_or_activation():
    blocks = " ".join(
        f"t{i} = Transpose(w) m{i} = MatMul(v{i}, t{i}) b{i} = Add(m{i}, w) v{i + 1} = Relu(b{i})"
        for i in range(20)
    )
    model = parse(f"g (float[2,2] v0) => (float[2,2] v20) <float[2,2] w = {{1, 2, 3, 4}}> {{ {blocks} }}")
    clusters = mark(model, max_cluster_size=18, find_repeats=False)
    assert len(clusters) > 4
    assert {(c.nodes[0].op_type, c.nodes[-1].op_type) for c in clusters} == {("Transpose", "Relu")}


@pytest.mark.parametrize(("products", "pieces"), [(40, 1), (42, 2), (100, 4)])
def test_many_products_are_shared_out_unless_a_size_is_given(products, pieces):
    blocks = " ".join(f"m{i} = MatMul(v{i}, v{i}) v{i + 1} = Relu(m{i})" for i in range(products))
    model = graph(blocks, f"v{products}", "float[2,2] v0")
    clusters = mark(model, find_repeats=False)
    assert [len(cluster.nodes) for cluster in clusters] == [2 * products // pieces] * pieces
    assert {cluster.nodes[-1].op_type for cluster in clusters} == {"Relu"}
    assert len(mark(model, find_repeats=False, max_cluster_size=500)) == 1


def test_a_deep_graph_needs_no_deep_stack():
    assert sum(len(cluster.nodes) for cluster in mark(chain(3000))) == 3000


@pytest.mark.parametrize("options", [{"max_cluster_size": 0}, {"fuel": -1}])
def test_impossible_options_are_errors(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ClusteringOptions(**options)


def test_a_mixture_of_experts_stands_alone_and_its_scores_enter_from_outside():
    body = """w = Constant<value = float16[2,2,2] {0, 0, 0, 0, 0, 0, 0, 0}>()  one = Constant<value_ints = [1]>()
        a = Relu(x)  b = Sigmoid(a)  c, i = TopK(b, one)  s = ScatterElements<axis = 1>(b, i, c)
        up = Cast<to = 1>(w)  m = com.microsoft.MoE(a, s, up, "", up)  n = Add(m, x)  y, j = TopK(n, one)"""
    clusters = mark(graph(body, opsets='"" : 18, "com.microsoft" : 1'))
    assert compiled(clusters) == ["a b", "c one s", "m up w", "n y"]
