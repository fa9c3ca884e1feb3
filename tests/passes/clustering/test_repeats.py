from collections import Counter

import onnx_ir as ir
import pytest

from benchmarks.decoder import write_decoder
from passes.clustering import explanation
from passes.folding import fold_shapes
from tests.passes.clustering.cutting import assert_same_answers, mark, scrambled, uses_of
from tests.passes.clustering.stacks import WIDTH, Stack, feeds_for, transformer

STYLES = {
    "pre-norm": {},
    "post-norm": {"post_norm": True},
    "cache": {"cache": True},
    "two masks": {"masks": 2},
}
EDITS = ["op", "scalar", "width", "adapter", "node first", "node within", "node last"]


def digests(model, **options):
    return [use.shard.digest for use in uses_of(model, [c for c in mark(model, **options) if not c.reason])]


def counts(model, **options):
    """How often each distinct shard is used, by first use."""
    return list(Counter(digests(model, **options)).values())


@pytest.mark.parametrize("style", ["pre-norm", "post-norm", "cache"])
def test_a_transformer_has_the_same_three_shards_at_any_depth(style):
    prologue, layer, _, epilogue = digests(transformer(2, **STYLES[style]))
    for layers in (2, 3, 4, 12, 40):
        assert digests(transformer(layers, **STYLES[style])) == [prologue, *[layer] * layers, epilogue]


@pytest.mark.parametrize("dims", [{}, {"batch_size": 1, "sequence_length": 8}], ids=["dynamic", "static"])
@pytest.mark.parametrize("layers", [2, 3, 12])
def test_a_llama_shaped_decoder_is_cut_on_the_residual_stream(tmp_path, layers, dims):
    model = ir.load(write_decoder(tmp_path / "decoder.onnx", layers, width=64, vocabulary=8, **dims))
    fold_shapes(model)
    prologue, *blocks, epilogue = uses_of(model, mark(model))
    assert [use.shard for use in blocks] == [blocks[0].shard] * layers
    assert [len(use.outputs) for use in blocks] == [1] * layers
    assert "MatMul" not in [node.op_type for node in prologue.nodes]
    assert [node.op_type for node in epilogue.nodes].count("MatMul") == 1


@pytest.mark.parametrize("style", STYLES)
def test_a_cut_transformer_computes_what_the_whole_does(style):
    model = transformer(3, **STYLES[style])
    assert_same_answers(model, uses_of(model, mark(model)), feeds_for(model))


@pytest.mark.parametrize("style", STYLES)
def test_other_weights_names_and_order_keep_every_digest(style):
    other = scrambled(transformer(4, seed=1, **STYLES[style]), 0)
    assert digests(other) == digests(transformer(4, **STYLES[style]))


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(("layers", "edited"), [(4, 1), (4, 2), (7, 3)])
def test_an_edit_to_one_layer_changes_only_its_shard(style, edit, layers, edited):
    before = digests(transformer(layers, **STYLES[style]))
    after = digests(transformer(layers, edits={edited: edit}, **STYLES[style]))
    assert len(set(after) - set(before)) == 1
    assert [d for d in after if d in before] in (before, before[: edited + 1] + before[edited + 2 :])


@pytest.mark.parametrize("style", ["pre-norm", "post-norm"])
@pytest.mark.parametrize("edit", EDITS)
def test_the_middle_of_three_layers_can_be_edited_too(style, edit):
    before = digests(transformer(3, **STYLES[style]))
    after = digests(transformer(3, edits={1: edit}, **STYLES[style]))
    assert len(set(after) - set(before)) == 1


@pytest.mark.parametrize("edited", [0, 5])
def test_an_edit_to_the_first_or_last_layer_keeps_the_others(edited):
    layer = digests(transformer(6))[1]
    assert digests(transformer(6, edits={edited: "op"})).count(layer) == 5


@pytest.mark.parametrize("pattern", ["ab", "aab", "aaaaab"])
def test_alternating_kinds_of_layer_add_no_shards_with_depth(pattern):
    def distinct(periods):
        edits = {i: "op" for i, kind in enumerate(pattern * periods) if kind == "b"}
        return len(counts(transformer(len(pattern) * periods, edits=edits)))

    assert distinct(3) == distinct(8) <= 4


@pytest.mark.parametrize("layers", [2, 3, 6])
def test_an_encoder_and_a_decoder_are_two_families(layers):
    stack = Stack()
    memory, x = stack.op("Sin", stack.input("source")), stack.op("Cos", stack.input("target"))
    masks = stack.mask("padding"), stack.mask("causal")
    for _ in range(layers):
        memory = stack.layer(memory, masks[0])
    memory = stack.norm(memory)
    for _ in range(layers):
        x = stack.layer(x, masks[1], memory=memory)
    assert counts(stack.model(stack.linear(stack.norm(x)))) == [1, layers, 1, layers, 1]


def test_two_towers_share_their_layer():
    stack = Stack()
    ends = []
    for name in ("text", "image"):
        x = stack.op("Sin", stack.input(name))
        for _ in range(3):
            x = stack.layer(x, None)
        ends.append(stack.norm(x))
    assert counts(stack.model(stack.op("Mul", *ends))) == [1, 6, 1]


def test_slices_of_a_stacked_input_go_to_the_prologue():
    stack = Stack()
    x, stacked = stack.op("Sin", stack.input("x")), stack.input("stacked", f"12,{WIDTH}")
    for i in range(6):
        past = stack.op("Slice", stacked, stack.constant([2 * i]), stack.constant([2 * i + 2]))
        x = stack.layer(x, None, past=past)
    model = stack.model(stack.norm(x))
    assert counts(model) == [1, 6, 1]
    assert_same_answers(model, uses_of(model, mark(model)), feeds_for(model))


def test_a_mask_that_reads_the_first_layer_makes_no_cycle():
    stack = Stack()
    x = stack.op("Sin", stack.input("x"))
    mask = None
    for _ in range(4):
        h = stack.norm(x)
        mask = mask or stack.op("ReduceMax", h, stack.constant([1]))
        x = stack.op("Add", x, stack.attention(h, h, mask))
        x = stack.op("Add", x, stack.feed_forward(stack.norm(x)))
    model = stack.model(stack.norm(x))
    assert counts(model) == [1, 3, 1]
    assert_same_answers(model, uses_of(model, mark(model)), feeds_for(model))


def test_every_layer_is_split_alike_around_a_fallback():
    model = transformer(5, edits=dict.fromkeys(range(5), "uncompilable"))
    assert counts(model) == [1, 5, 5, 1]
    assert_same_answers(model, uses_of(model, mark(model)), feeds_for(model))


def test_every_layer_is_split_alike_by_the_size_limit():
    model = transformer(5)
    assert max(len(cluster.nodes) for cluster in mark(model, max_cluster_size=30)) <= 30
    assert counts(model, max_cluster_size=30) == [1, 5, 5, 1]


def test_a_last_lone_norm_compiles_alone():
    stack = Stack()
    x = stack.input("x")
    for _ in range(3):
        x = stack.layer(x, None)
    *layers, last = mark(stack.model(stack.op("LayerNormalization", x, stack.weight(WIDTH))))
    assert ([node.op_type for node in last.nodes], last.reason) == (["LayerNormalization"], None)
    assert "block 2 of 3" in explanation(layers[1].nodes[0])


def test_repeats_can_be_turned_off():
    assert counts(transformer(4), find_repeats=False) == [1]


def test_a_few_small_blocks_are_left_whole():
    stack = Stack()
    x = stack.input("x")
    for _ in range(6):
        h = x
        for _ in range(3):
            h = stack.op("Relu", stack.op("Gemm", h, stack.weight(WIDTH, WIDTH)))
        x = stack.op("Add", x, h)
    assert counts(stack.model(x)) == [1]


def test_many_tiny_blocks_are_compiled_several_at_a_time():
    stack = Stack()
    x = stack.input("x")
    for _ in range(1000):
        x = stack.op("Relu", stack.linear(x))
    model = stack.model(x)
    uses = uses_of(model, mark(model))
    assert 10 < len(uses) < 100
    assert len({use.shard for use in uses}) <= 2
    assert {use.nodes[-1].op_type for use in uses} == {"Relu"}
