from passes.graph.edges import canonical_order, constant_of, operands
from tests.passes.clustering.cutting import name_of, parse


def test_operands_skip_empty_names_and_add_captures_from_any_depth():
    inner = "r0 = Add(x, w)"
    for depth in range(1, 25):
        inner = f"""r{depth} = If(c) <then_branch = t () => (float[2] r{depth - 1}) {{ {inner} }},
                                      else_branch = e () => (float[2] e{depth}) {{ e{depth} = Neg(x) }}>"""
    model = parse(
        f"""g (float[2] x, bool c) => (float[2] y) <float[2] w = {{1, 2}}, float top = {{1}}> {{
        {inner} y = Clip(r24, "", top) }}"""
    )
    branch, clip = model.graph
    assert [value.name for value in operands(branch)] == ["c", "x", "c", "w"]
    assert [value.name for value in operands(clip)] == ["r24", "top"]


def test_the_canonical_order_follows_operands_and_drops_dead_nodes():
    model = parse("g (float[2] x) => (float[2] y) { a = Relu(x) dead = Abs(a) b = Neg(x) y = Sub(b, a) }")
    assert list(map(name_of, canonical_order(model.graph))) == ["b", "a", "y"]


def test_a_default_for_an_input_is_no_constant():
    model = parse(
        """g (float[1] x, float[1] default) => (float[1] y) <float[1] default = {1}, float[1] w = {2}> {
        k = Constant<value_floats = [3.0]>() y = Sum(x, default, w, k) }"""
    )
    tensors = [constant_of(value) for value in model.graph[1].inputs]
    assert [None if tensor is None else tensor.numpy().item() for tensor in tensors] == [None, None, 2, 3]
