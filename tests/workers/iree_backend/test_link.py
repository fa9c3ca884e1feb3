"""The linker edits IREE's own output, so it is tested on what the installed compiler really makes."""

import io

import iree.runtime
import numpy as np
import onnx
import pytest

from farm.targets import resolve_target
from farm_runtime.bundle.parameters import ArchiveLayout, parameter_key
from farm_runtime.engines.iree_module import LoadedModule, raw_bytes
from passes.runner import PassRunner
from tests.building import parse
from workers.host.isolation import Sandbox
from workers.iree_backend import recipes
from workers.iree_backend.compiler import Compiler
from workers.iree_backend.link import Call, Function, link_text, number_uses
from workers.iree_backend.tools import serialise
from workers.messages.requests import Limits

FLOAT = np.dtype(np.float32)


def piece(prefix, text, inputs):
    host = resolve_target("host")
    compiler = Compiler(Sandbox(Limits()), PassRunner(), threads=1)
    mlir = compiler.to_mlir(onnx.shape_inference.infer_shapes(parse(text)), inputs)
    flags = (*host.flags, *recipes.ladder(host, data_tiling=True, extra=())[0].flags)
    return compiler.build(mlir, flags, prefix)[0].piece


@pytest.fixture(scope="module")
def pieces():
    texts = {
        "layer": """g (float[N,32] x, float[32,32] w, float[32] b) => (float[N,32] y, float[N,32] raw) {
                        raw = MatMul(x, w)  s = Add(raw, b)  y = Tanh(s) }""",
        "deaf": "g (float[N,32] x, float[32] w) => (float[32] y) { y = Neg(w) }",
        "copying": "g (float[N,32] x) => (float[?,32] y) { y = Concat<axis = 0>(x, x) }",
    }
    return {prefix: piece(prefix, text, 1) for prefix, text in texts.items()}


def weights(layers):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) / 6 for _ in range(layers) for shape in ((32, 32), (32,))]


def chain(layers):
    return [Call("layer", (2 * n, 2 * n + 1), (2 * n,), (2 * n + 2, 2 * n + 3)) for n in range(layers)]


def run(pieces, calls, outputs, parameters, x):
    module = serialise(link_text(pieces, [Function("main", (0,), outputs, tuple(calls))]))
    loaded = LoadedModule("local-task", module, [raw_bytes(array) for array in parameters])
    return [loaded.to_host(result, FLOAT) for result in loaded.call("main", [loaded.to_device(x)])]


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
