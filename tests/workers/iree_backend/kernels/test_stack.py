"""No kernel may need more stack than the runtime's threads have, which is 128 KiB."""

import subprocess

import pytest

from farm.targets import resolve_target
from tests.workers.iree_backend.kernels.cases import Cases
from tests.workers.iree_backend.kernels.compiled import lowered
from tests.workers.iree_backend.kernels.test_families import assert_agree
from workers.iree_backend.compile import recipes
from workers.iree_backend.mlir.tools import stock_compiler

WITH_SCRATCH = """
stream.executable private @own {
  stream.executable.export public @kernel workgroups() -> (index, index, index) {
    %one = arith.constant 1 : index
    stream.return %one, %one, %one : index, index, index
  }
  builtin.module {
    func.func @kernel(%given: !stream.binding, %at: index) {
      %zero = arith.constant 0 : index
      %memory = stream.binding.subspan %given[%zero] : !stream.binding -> memref<1xi8>
      %scratch = memref.alloca() : memref<BYTESxi8>
      %before = memref.load %memory[%zero] : memref<1xi8>
      memref.store %before, %scratch[%at] : memref<BYTESxi8>
      %after = memref.load %scratch[%zero] : memref<BYTESxi8>
      memref.store %after, %memory[%zero] : memref<1xi8>
      return
    }
  }
}
func.func @main(%x: tensor<1xi8>, %at: index) -> tensor<1xi8> {
  %y = flow.dispatch @own::@kernel(%x, %at) : (tensor<1xi8>, index) -> %x
  return %y : tensor<1xi8>
}
"""


def test_every_recipe_refuses_a_kernel_whose_scratch_would_fill_the_stack():
    target = resolve_target("x86-64-v3")
    for recipe in recipes.ladder(target, data_tiling=True, extra=()):
        command = [stock_compiler(), "-", *target.flags, *recipe.flags]
        fitting, filling = (
            subprocess.run(command, input=WITH_SCRATCH.replace("BYTES", size).encode(), capture_output=True)
            for size in ("60000", "120000")
        )
        assert not fitting.returncode, fitting.stderr.decode()
        assert b"exceeded stack allocation limit" in filling.stderr, recipe.name


def hungry(c):
    """A wide head, a long window, and the most channels that Winograd takes."""
    q, k, v = c.input((1, 140, 256)), c.input((1, 256, 70)), c.input((1, 70, 256))
    c.output(c.op("MatMul", c.op("Softmax", c.op("Div", c.op("MatMul", q, k), 16.0)), v))
    c.output(c.op("Conv", c.input((1, 8, 600)), c.array((8, 8, 500)) / 60, pads=[9, 9]))
    c.output(c.op("Conv", c.input((1, 32, 6, 6)), c.array((1024, 32, 3, 3)) / 17, pads=[1] * 4))


def test_the_kernels_with_the_most_scratch_run_on_the_stock_runtimes_threads(tmp_path):
    hungry(c := Cases(0))
    assert {"attention", "product", "winograd"} <= set(assert_agree(c, tmp_path).families)


def test_a_family_that_takes_more_scratch_than_it_may_is_caught(monkeypatch):
    monkeypatch.setattr("workers.iree_backend.kernels.routine.STACK_BYTES", 16 << 10)
    hungry(c := Cases(0))
    with pytest.raises(AssertionError, match="must fit the stack"):
        lowered(c.model())
