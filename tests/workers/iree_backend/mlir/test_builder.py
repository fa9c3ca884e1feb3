"""MLIR's own folding of constants tells what each operator means."""

import operator

import pytest
from iree.compiler import ir
from iree.compiler.passmanager import PassManager
from onnx_ir import DataType

from passes.shapes import Expr
from workers.iree_backend.mlir.block import Block
from workers.iree_backend.mlir.elements import FLOAT, INT64, UINT8
from workers.iree_backend.mlir.sizes import floored, leftover
from workers.iree_backend.mlir.value import Value

INT8 = DataType.INT8


def folded(result):
    with ir.Context():
        body = f"{result.block.text}\nreturn {result} : {result.type}"
        module = ir.Module.parse(f"func.func @main() -> {result.type} {{\n{body}\n}}")
        PassManager.parse("builtin.module(canonicalize)").run(module.operation)
        constant, _ = module.body.operations[0].regions[0].blocks[0].operations
        return constant.attributes["value"].value


@pytest.mark.parametrize(
    ("apply", "left", "right", "dtype", "expected"),
    [
        (operator.truediv, -7, 2, INT8, -3),
        (operator.truediv, 249, 2, UINT8, 124),
        (operator.truediv, -7, 2, FLOAT, -3.5),
        (operator.mod, -7, 2, INT8, -1),
        (operator.floordiv, 7, 2, INT64, 3),
        (leftover, 7, 2, INT64, 1),
        (floored, -7, 2, INT64, -4),
        (operator.rshift, -8, 1, INT8, -4),
        (operator.rshift, 248, 1, UINT8, 124),
        (operator.add, 127, 1, INT8, -128),
        (operator.gt, 200, 1, UINT8, True),
        (operator.gt, -56, 1, INT8, False),
        (Value.is_within, -1, 5, INT64, False),
    ],
)
def test_an_operator_means_what_it_does_in_c(apply, left, right, dtype, expected):
    assert folded(apply(Block().constant(left, dtype), right)) == expected


@pytest.mark.parametrize(
    ("text", "expected"), [("2*a*b - 1", 29), ("(a - 2*b) // 2", -4), ("max(a, b - 4)", 3)]
)
def test_an_expression_of_sizes(text, expected):
    block = Block()
    block.sizes = {"a": block.number(3), "b": block.number(5)}
    assert folded(block.size(Expr.parse(text))) == expected


def test_a_region_shares_what_lies_around_it_and_keeps_its_own():
    block = Block()
    x = block.number(3)
    before = x * x
    with block.when(x > 0):
        assert x * x == before
        inside = x + x
    assert x + x != inside


def test_a_loop_of_one_turn_leaves_no_code():
    block = Block()
    assert list(block.range(4, 8, 4)) == [4]
    assert not block.text


def test_an_isolated_body_captures_only_the_outer_values_that_it_uses():
    block = Block()
    used, _unused = block.number(3), block.number(4)
    with block.isolated() as body, block.loop(4) as turn:
        turn + used
    assert body.captured == {used.name: "i64"}
    assert "scf.for" in body.text and "scf.for" not in block.text
