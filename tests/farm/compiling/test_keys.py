import sys

import onnx_ir as ir
import pytest

import farm
from farm.compiling import keys
from farm.manifest import Job
from farm.manifest.options import Effect, Options
from farm.targets import resolve_target
from passes.shapes import ShapeAnalysis
from passes.shards import encapsulate
from tests.harness.building import parse
from tests.harness.fake_worker import FakeWorker, fails
from workers.messages.requests import Recipe

RECIPE = Recipe(name="any", flags=("--a",))
OTHER_VALUES = {
    "decoder_weights": "int4",
    "precision": "bf16",
    "min_cluster_size": 9,
    "max_cluster_size": 9,
    "find_repeats": False,
    "fuel": 9,
    "force": ("a",),
    "opt_out": ("a",),
    "scopes": {"a": ("b",)},
    "share_lengths": False,
    "data_tiling": False,
    "compiler_flags": ("--b",),
    "compiler": sys.executable,
    "max_retries": 0,
    "tuning": "tune",
    "check": False,
    "analysis_sampling_rate": 9,
    "analysis_allowances": {"reachability": 9},
}


def code_key(
    text="g (float[2] x) => (float[2] y) { y = Relu(x) }", opset=18, target="x86-64-v3", recipe=RECIPE
):
    model = ir.from_proto(parse(text, opset))
    (use,) = encapsulate(model, ShapeAnalysis(model), [list(model.graph)])
    return keys.code_key(use.shard, resolve_target(target), recipe, Options(), {})


def plan_key(**options):
    host = resolve_target("host")
    return keys.plan_key(
        "digest", Job("job", "/model.onnx", ({},), {}, (host,), Options(**options), ()), {}, host, host
    )


@pytest.mark.parametrize(
    ("change", "ingredients"),
    [
        ({"text": "g (float[2] a) => (float[2] b) { b = Relu(a) }"}, set()),
        ({"recipe": Recipe(name="renamed", flags=("--a",))}, set()),
        ({"text": "g (float[2] x) => (float[2] y) { y = Tanh(x) }"}, {"graph"}),
        ({"text": "g (float[3] x) => (float[3] y) { y = Relu(x) }"}, {"graph", "boundary"}),
        ({"opset": 19}, {"graph", "opsets"}),
        ({"target": "x86-64-v4"}, {"target"}),
        ({"recipe": Recipe(name="any", flags=("--b",))}, {"flags"}),
        ({"recipe": Recipe(name="any", flags=("--a",), expand=True)}, {"flags"}),
        ({"recipe": Recipe(name="any", flags=("--a",), kernels=True)}, {"flags"}),
    ],
)
def test_a_change_shows_in_the_ingredient_that_names_it(change, ingredients):
    before, after = code_key(), code_key(**change)
    assert {
        name for name, value in before.ingredients.items() if after.ingredients[name] != value
    } == ingredients
    assert (before.digest == after.digest) == (not ingredients)


def test_host_is_resolved_in_the_key():
    assert "host" not in code_key(target="host").ingredients["target"]


def test_each_option_declares_whether_it_is_in_the_keys():
    effects = {
        name: [m for m in field.metadata if isinstance(m, Effect)]
        for name, field in Options.model_fields.items()
    }
    assert all(len(declared) == 1 for declared in effects.values())
    assert {name for name, declared in effects.items() if declared == [Effect.PLAN]} == set(OTHER_VALUES)


@pytest.mark.parametrize("option", OTHER_VALUES)
def test_an_option_that_affects_the_code_changes_the_plan_s_key(option):
    assert plan_key(**{option: OTHER_VALUES[option]}) != plan_key()


def test_the_other_options_do_not():
    assert plan_key(fallback=False, shard_time_limit=1, memory_limit=1, record_core="/f") == plan_key()


@pytest.mark.parametrize("library", ["onnx", "onnx-ir"])
def test_the_libraries_that_lower_a_shard_are_in_its_key(monkeypatch, library):
    before, installed = (code_key(), plan_key()), keys.installed
    monkeypatch.setattr(keys, "installed", lambda name: "0" if name == library else installed(name))
    assert code_key() != before[0] and plan_key() != before[1]


def test_a_file_that_a_flag_names_is_in_the_code_s_key_and_the_plan_s(lab):
    spec = lab.folder / "spec.mlir"
    flags, worker = [f"--iree-codegen-tuning-spec-path={spec}"], FakeWorker(lambda _: fails("refused"))
    options = {"compiler_flags": flags, "min_cluster_size": 1, "max_retries": 0}
    model, asked = lab.save("g (float[2] x) => (float[2] y) { y = Neg(x) }"), []
    for text in ("first", "first", "second"):
        spec.write_text(text)
        with worker.in_place():
            farm.build(model, options=options, output=lab.output, cache=lab.cache)
        asked.append(len(worker.requests))
    assert asked == [1, 1, 2]
