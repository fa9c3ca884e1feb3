"""From a shard to its MLIR. Nothing here is compiled."""

import onnx_ir as ir
import pytest
from iree.compiler import ir as mlir

from farm.targets import resolve_target
from passes.folding import fold_shapes
from passes.runner import PassRunner
from passes.shards import encapsulate
from tests.harness.building import parse
from workers.inference import open_shard
from workers.iree_backend.compile.recipes import ladder
from workers.iree_backend.lower import lower
from workers.iree_backend.ops import ENTRIES
from workers.iree_backend.ways.entry import Entry
from workers.iree_backend.ways.generated import Iree

EVERY_KIND = f"""g (float[n,4] x, int64[2] i) => (y) <float[4,4] w = {{{", ".join(map(str, range(16)))}}}> {{
    p = MatMul(x, w)  r = Gather(p, i)  s = Sin(r)  y = NonZero(s) }}"""
IN_A_LOOP = """g (float[4] x, int64 count) => (y) <bool yes = {1}> { y = Loop(count, yes, x) <body =
    b (int64 turn, bool go, float[4] a) => (bool on, float[4] s) { on = Identity(go)  s = Sin(a) }> }"""


def lowered(text, ops=()):
    model, target = ir.serde.deserialize_model(parse(text)), resolve_target("x86-64-v3")
    (use,) = encapsulate(model, fold_shapes(model), [list(model.graph)])
    recipe = ladder(target, ops, data_tiling=True, extra=())[0]
    return lower(use.shard, open_shard(use.shard)[0], PassRunner(), recipe, target)


def verified(shard):
    return str(mlir.Module.parse(shard.to_mlir(), mlir.Context()))


def test_kernels_guards_formulas_and_procedures_join_irees_own_ops():
    shard = lowered(EVERY_KIND, ["MatMul"])
    main = verified(shard).partition("func.func @main")[2]
    for part in ("@kernels::@product_", "@procedures::@report_", "linalg.generic", "@procedures::@nonzero_"):
        assert part in main
    assert '"onnx.Gather"' in main and "Generated" not in main
    assert [complaint.what for complaint in shard.complaints] == ["index"]
    assert not shard.is_all_kernels and not shard.model.metadata_props


def test_generated_code_stands_in_a_loops_body():
    text = verified(lowered(IN_A_LOOP))
    assert "linalg.generic" in text.partition("torch.prim.Loop")[2].partition("torch.prim.Loop.condition")[0]


def test_a_node_that_no_way_fits_is_refused_with_the_reasons(monkeypatch):
    monkeypatch.setitem(ENTRIES, "Sin", Entry(Iree(unless=lambda _site: "it is too steep")))
    with pytest.raises(NotImplementedError, match="no way to compile Sin fits: it is too steep"):
        lowered("g (float[4] x) => (y) { y = Sin(x) }")
