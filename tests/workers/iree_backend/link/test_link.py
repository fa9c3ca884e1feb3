"""The linker edits IREE's own output, so it is tested on what the installed compiler really makes."""

import io
import random

import iree.runtime
import numpy as np
import onnx
import pytest

from farm.targets import resolve_target
from farm_runtime.bundle.calls import Call, Function, number_uses
from farm_runtime.bundle.parameters import ArchiveLayout, parameter_key
from farm_runtime.engines.device import DeviceTensor, open_device
from farm_runtime.engines.iree_module import Arena, LoadedModule, LoneShard
from farm_runtime.engines.weights import Weights
from passes.runner import PassRunner
from tests.harness.building import parse
from workers.host.isolation import Sandbox
from workers.iree_backend.compile import recipes
from workers.iree_backend.compile.compiler import Compiler
from workers.iree_backend.link.program.linker import link_text
from workers.iree_backend.mlir.tools import serialise
from workers.iree_backend.stages.importing import import_shard
from workers.messages.requests import Limits

FLOAT = np.dtype(np.float32)


PACKING = """
stream.executable private @pack_twice {
  stream.executable.export public @pack_twice workgroups() -> (index, index, index) {
    %one = arith.constant 1 : index
    stream.return %one, %one, %one : index, index, index
  }
  builtin.module {
    func.func @pack_twice(%from: !stream.binding, %to: !stream.binding)
        attributes {translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>} {
      %c0 = arith.constant 0 : index
      %w = stream.binding.subspan %from[%c0] : !stream.binding -> memref<32xf32>
      %p = stream.binding.subspan %to[%c0] : !stream.binding -> memref<32xf32>
      %once = vector.load %w[%c0] : memref<32xf32>, vector<32xf32>
      %twice = arith.addf %once, %once : vector<32xf32>
      vector.store %twice, %p[%c0] : memref<32xf32>, vector<32xf32>
      return
    }
  }
}
""" + "".join(
    f"""
util.global private @w{n} = #stream.parameter.named<"model"::"{parameter_key(n)}"> : tensor<32xf32>
util.global private @packed{n} : tensor<32xf32>
util.initializer {{
  %w = util.global.load @w{n} : tensor<32xf32>
  %p = flow.dispatch @pack_twice::@pack_twice(%w) : (tensor<32xf32>) -> tensor<32xf32>
  %apart = util.optimization_barrier %p : tensor<32xf32>
  util.global.store %apart, @packed{n} : tensor<32xf32>
  util.return
}}"""
    for n in (0, 1)
)
PACKED_SUM = f"""module {{ {PACKING}
func.func @main(%given: !torch.vtensor<[32],f32>) -> !torch.vtensor<[32],f32> {{
  %x = torch_c.to_builtin_tensor %given : !torch.vtensor<[32],f32> -> tensor<32xf32>
  %a = util.global.load @packed0 : tensor<32xf32>
  %b = util.global.load @packed1 : tensor<32xf32>
  %s = arith.mulf %x, %a : tensor<32xf32>
  %y = arith.addf %s, %b : tensor<32xf32>
  %back = torch_c.from_builtin_tensor %y : tensor<32xf32> -> !torch.vtensor<[32],f32>
  return %back : !torch.vtensor<[32],f32>
}} }}"""
ROWS, TORCH_ROWS = "tensor<?x32xf32>", "!torch.vtensor<[?,32],f32>"
TANGLED = f"""module {{
func.func @main(%given: {TORCH_ROWS}) -> ({TORCH_ROWS}, {TORCH_ROWS}) {{
  %x = torch_c.to_builtin_tensor %given : {TORCH_ROWS} -> {ROWS}
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %rows = tensor.dim %x, %c0 : {ROWS}
  %y = scf.for %i = %c0 to %rows step %c1 iter_args(%v = %x) -> {ROWS} {{
    %n = arith.negf %v : {ROWS}
    scf.yield %n : {ROWS}
  }}
  %back = torch_c.from_builtin_tensor %y : {ROWS} -> {TORCH_ROWS}
  return %given, %back : {TORCH_ROWS}, {TORCH_ROWS}
}} }}"""
"""Its input, and that negated once for each row."""


def piece(prefix, text, inputs=1):
    host = resolve_target("host")
    compiler = Compiler(Sandbox(Limits()), PassRunner(), threads=1)
    mlir = text
    if not text.startswith("module"):
        mlir = import_shard(onnx.shape_inference.infer_shapes(parse(text)), inputs, (), "")
    flags = (*host.flags, *recipes.ladder(host, data_tiling=True, extra=())[0].flags)
    built, _ = compiler.build(mlir, flags, prefix)
    assert hasattr(built, "piece"), built
    return built.piece


@pytest.fixture(scope="module")
def pieces():
    texts = {
        "layer": """g (float[N,32] x, float[32,32] w, float[32] b) => (float[N,32] y, float[N,32] raw) {
                        raw = MatMul(x, w)  s = Add(raw, b)  y = Tanh(s) }""",
        "deaf": "g (float[N,32] x, float[32] w) => (float[32] y) { y = Neg(w) }",
        "copying": "g (float[N,32] x) => (float[?,32] y) { y = Concat<axis = 0>(x, x) }",
        "passing": "g (float[N,32] x) => (float[N,32] same, float[N,32] y) { same = Identity(x)  y = Neg(x) }",
        "tangled": TANGLED,
    }
    return {prefix: piece(prefix, text) for prefix, text in texts.items()}


def weights(layers):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) / 6 for _ in range(layers) for shape in ((32, 32), (32,))]


def chain(layers):
    return [Call("layer", (2 * n, 2 * n + 1), (2 * n,), (2 * n + 2, 2 * n + 3)) for n in range(layers)]


def run(pieces, calls, outputs, parameters, x):
    module = serialise(link_text(pieces, [Function("main", (0,), outputs, tuple(calls))]))
    return LoneShard("local-task", module, parameters).run([x], [FLOAT] * len(outputs))


def expected(parameters, x):
    for w, b in zip(parameters[::2], parameters[1::2], strict=True):
        x = np.tanh(x @ w + b)
    return x


def test_each_use_has_its_own_weights_and_all_share_one_copy_of_the_code(pieces):
    parameters, x = weights(200), np.ones((5, 32), np.float32)
    (y,) = run(pieces, chain(200), (400,), parameters, x)
    np.testing.assert_allclose(y, expected(parameters, x), atol=1e-5)
    one, many = (
        len(serialise(link_text(pieces, [Function("main", (0,), (2,), tuple(chain(n)))]))) for n in (1, 200)
    )
    assert (many - one) / 199 < 200


def test_a_cluster_that_reads_no_input_does_not_break_the_chain_of_fences(pieces):
    parameters, x = weights(8), np.ones((4096, 32), np.float32)
    calls = [*chain(8), Call("deaf", (1,), (16,), (90,)), Call("copying", (), (16,), (91,))]
    negated, doubled = run(pieces, calls, (90, 91), parameters, x)
    np.testing.assert_array_equal(negated, -parameters[1])
    np.testing.assert_allclose(doubled, np.tile(expected(parameters, x), (2, 1)), atol=1e-5)
    (y,) = run(pieces, calls[:-1], (16,), parameters, x)
    np.testing.assert_allclose(y, expected(parameters, x), atol=1e-5)


def random_function(chance, name):
    """Calls that read any earlier value, of which some return their input. Also its values, as NumPy gives them."""
    parameters, values, calls = weights(4), [np.linspace(-1, 1, 96, dtype=np.float32).reshape(3, 32)], []
    for _ in range(chance.randrange(1, 14)):
        read, layer = chance.choice(range(len(values))[-5:]), 2 * chance.randrange(4)
        kind, x, made = chance.choice(["layer", "passing", "tangled"]), values[read], len(values)
        calls.append(Call(kind, (layer, layer + 1) * (kind == "layer"), (read,), (made, made + 1)))
        raw = x @ parameters[layer]
        values += [np.tanh(raw + parameters[layer + 1]), raw] if kind == "layer" else [x, -x]
    outputs = (*chance.sample(range(len(values)), 2), len(values) - 1)
    return Function(name, (0,), outputs, tuple(calls)), values


@pytest.mark.parametrize("threads", [1, 2])
def test_no_slot_is_reused_while_it_is_read_and_no_result_lies_in_one(pieces, threads):
    assert pieces["passing"].homes == (~0, 0)
    assert pieces["tangled"].homes is None
    chance = random.Random(0)
    cases = [random_function(chance, f"f{number}") for number in range(30)]
    module = serialise(link_text(pieces, [function for function, _ in cases]))
    device = open_device("local-task", threads)
    context = LoadedModule(device, module, Weights.borrowed(weights(4)), {}).context(Arena())
    results = [context.call(function.name, [device.tensor(values[0]).view]) for function, values in cases]
    for (function, values), views in zip(cases, results, strict=True):
        for value, view in zip(function.outputs, views, strict=True):
            np.testing.assert_allclose(DeviceTensor(device, view, FLOAT).copy(), values[value], atol=1e-4)


def test_a_steady_call_allocates_only_its_result(pieces):
    module = serialise(link_text(pieces, [Function("main", (0,), (16,), tuple(chain(8)))]))
    device = open_device("local-task", 1)
    context = LoadedModule(device, module, Weights.borrowed(weights(8)), {}).context(Arena())

    def allocated(rows):
        given = device.tensor(np.ones((rows, 32), np.float32))
        before = device.hal.allocator.statistics["device_bytes_allocated"]
        context.call("main", [given.view])
        return (device.hal.allocator.statistics["device_bytes_allocated"] - before) / (rows * 32 * 4)

    assert allocated(1024) > 6
    # The last cluster's two results share one allocation.
    assert [allocated(1024), allocated(512)] == [2, 2]


def test_a_weight_is_packed_once_for_all_uses_and_modules():
    shard = piece("sum", PACKED_SUM)
    assert [each.parameters for each in shard.packed] == [(0,), (1,)]
    device, packed = open_device("local-task", 1), {}
    parameters = [np.full(32, number, np.float32) for number in (1, 2, 3)]

    def result(*uses):
        calls = tuple(Call("sum", use, (n,), (n + 1,)) for n, use in enumerate(uses))
        module = serialise(link_text({"sum": shard}, [Function("main", (0,), (len(uses),), calls)]))
        context = LoadedModule(device, module, Weights.borrowed(parameters), packed).context(Arena())
        (view,) = context.call("main", [device.tensor(np.ones(32, np.float32)).view])
        return set(DeviceTensor(device, view, FLOAT).copy().tolist())

    assert (result((0, 1), (1, 0)), len(packed)) == ({(2 + 4) * 4 + 2}, 2)
    # A module that packed them again would see the change.
    parameters[0][:] = parameters[1][:] = 100
    assert (result((1, 2), (0, 0)), len(packed)) == ({(4 + 6) * 2 + 2}, 3)


def test_uses_with_the_same_weights_are_loaded_once():
    calls = [Call("layer", parameters, (), ()) for parameters in ((0, 1), (2, 3), (0, 1))]
    assert number_uses(calls) == {"layer": {(0, 1): 0, (2, 3): 1}}


def test_iree_reads_the_archives_that_we_write(tmp_path):
    layout, archive = ArchiveLayout(), io.BytesIO()
    data = [(layout.reserve(len(part)), part) for part in (b"first", b"x" * 5000)]
    places = [(offset, len(part)) for offset, part in (data[1], data[0], data[1])]
    for offset, part in (*data, *layout.index(places)):
        archive.seek(offset)
        archive.write(part)
    (tmp_path / "a.irpa").write_bytes(archive.getvalue())
    index = iree.runtime.ParameterIndex()
    index.load(str(tmp_path / "a.irpa"), mmap=True)
    found = {key: bytes(entry.file_view) for key, entry in index.items()}
    assert found == {parameter_key(0): b"x" * 5000, parameter_key(1): b"first", parameter_key(2): b"x" * 5000}
