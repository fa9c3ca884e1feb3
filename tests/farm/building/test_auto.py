"""`precision=auto` on a small model, of whose four like layers the second has by far the most error in int8."""

import os
import platform

import numpy as np
import onnx
import pytest

import farm
from benchmarks.chromium import CHROMIUM, chromium
from farm.building.away import placing
from farm.cli.summary import build_summary
from farm.mixing import variants
from farm.targets import resolve_target
from farm.verifying import measure
from farm_runtime.bundle.format import read_index
from farm_runtime.engines.reference import Reference
from farm_runtime.errors import UsageError
from tests.farm.reporting.reader import Reader
from tests.harness.building import OTHER_CPU, parse
from tests.harness.local_workers import local_workers
from workers import backend

pytestmark = pytest.mark.skipif(
    not backend.has_kernels(resolve_target("host")), reason="this CPU has no int8"
)
WIDTH, LAYERS, BUDGET = 512, 4, 0.006
OPTIONS = {"precision": "auto", "scopes": {f"layer{n}": [f"layer{n}/*"] for n in range(LAYERS)}}
# Where the CPU has bfloat16, the hard layer may take that.
ALL_BUT_THE_SECOND = [True, False, True, True]


def save_model(path, hard=1, masked=False):
    body = " ".join(
        f"p{n} = MatMul(h{n}, u{n}) a{n} = Relu(p{n}) q{n} = MatMul(a{n}, v{n}) h{n + 1} = Add(h{n}, q{n})"
        for n in range(LAYERS)
    )
    tensor = f"float[batch, tokens, {WIDTH}]"
    mask = ", int64[batch, tokens] mask" * masked
    model = parse(f"g ({tensor} h0{mask}) => ({tensor} h{LAYERS}) {{{body}}}")
    for place, node in enumerate(model.graph.node):
        node.name = f"layer{place // 4}/{place}"
    rng = np.random.default_rng(0)
    for n in range(LAYERS):
        for kind, scale in (("u", 1), ("v", 3 if n == hard else 0.1)):
            weight = rng.standard_normal((WIDTH, WIDTH), np.float32) * np.float32(scale / WIDTH**0.5)
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"{kind}{n}"))
    onnx.save(model, path)
    os.utime(path, (hard + 1, hard + 1))
    return path


def sample(seed, tokens=32):
    return {"h0": np.random.default_rng(seed).standard_normal((8, tokens, WIDTH), np.float32)}


async def never(*_):
    return False


class Auto:
    def __init__(self, folder, cache):
        self.model, self.cache, self.out = save_model(folder / "model.onnx"), cache, folder / "out"
        self.bundle = self.out / "model"

    def build(self, *, options=(), prelude="", **keywords):
        given = {
            "inputs": [sample(1), sample(2)],
            "expect": {"max_relative_error": BUDGET},
            "options": {**OPTIONS, **dict(options)},
        }
        with local_workers(2, job_prelude=prelude, hosts=("elsewhere",) if "address" in keywords else None):
            self.report = farm.build(
                self.model, output=self.out, cache=self.cache, verbose=True, **given | keywords
            )
        (self.job,) = self.report.jobs
        tasks = (*self.job.driver_tasks, *self.report.core_usage.records)
        self.searches = sum(each.task == "search" for each in tasks)
        return self.job

    def in_int8(self, number=0):
        """By the bundle itself: whether each layer's weights are narrow."""
        assert self.job.status == "ok", self.job.error
        index = read_index(self.bundle)
        steps = (step for step in index.variants[number].program.steps if len(step.parameters) >= 2)
        return [any(index.parameters[n].narrowed_axis for n in step.parameters) for step in steps]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("auto")
    auto = Auto(folder, folder / "cache")
    auto.build()
    return auto


@pytest.fixture
def auto(tmp_path, first):
    return Auto(tmp_path, first.cache)


def test_it_narrows_all_that_the_budget_has_room_for_and_keeps_it_on_other_inputs(first):
    assert first.in_int8() == ALL_BUT_THE_SECOND and first.searches == 1
    (variant,), feeds = first.job.variants, sample(3, tokens=50)
    (ours,), (theirs,) = farm.load(first.bundle).run(None, feeds), Reference(str(first.model)).run(feeds)
    assert 1e-4 < np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) < BUDGET
    (chosen,) = [each for each in variant.mix.trials if each.precisions == variant.mix.chosen]
    assert chosen.relative_error == pytest.approx(variant.accuracy.relative_error, rel=0.01)
    assert chosen.share < chosen.share_with_margin <= 1
    precisions = {shard.digest: shard.precision for shard in variant.shards}
    assert tuple(precisions[variant.graph[n].shard] for n in variant.mix.clusters) == variant.mix.chosen
    assert (first.bundle / "weights.irpa").stat().st_size < 0.5 * first.model.stat().st_size
    assert any("3 in int8, for about 0." in line for line in build_summary(first.report, first.out))


def test_it_searches_again_only_for_other_weights_samples_or_accuracy_gates(auto):
    assert not auto.build().unchanged and auto.searches == 1 and auto.report.compiles == 0
    mix = auto.job.variants[0].mix
    assert auto.build().unchanged and not auto.searches and auto.job.variants[0].mix == mix
    auto.model.touch()
    assert auto.build(expect={"max_relative_error": BUDGET, "max_fallback_nodes": 0}).variants[0].mix == mix
    assert not auto.searches
    save_model(auto.model, hard=3)
    auto.build()
    assert auto.searches == 1 and auto.in_int8() == [True, True, True, False]
    auto.build(inputs=[sample(1), sample(4)])
    assert auto.searches == 1
    auto.build(inputs=[sample(1), sample(4)], expect={"max_relative_error": 0.1})
    assert auto.searches == 1 and auto.in_int8() == [True] * 4 and auto.report.compiles == 0


@pytest.mark.parametrize("tight", [{"min_row_cosine": 1 - 1e-10}, {"tolerance": 1e-4}])
@pytest.mark.slow
def test_every_gate_counts(auto, tight):
    auto.build(expect={"max_relative_error": 0.1, **tight})
    assert auto.in_int8() == [False] * 4


@pytest.mark.slow
def test_the_reference_and_the_outputs_count(auto, tmp_path):
    other = save_model(tmp_path / "other.onnx", hard=2)
    job = auto.build(expect={"max_relative_error": 0.1, "reference": str(other)})
    assert set(job.variants[0].mix.chosen) == {"exact"} and "against other.onnx" in job.error
    assert 'has no output "h5"' in auto.build(expect={"max_relative_error": 0.1, "outputs": "h5"}).error


def test_lengths_share_one_mix_and_one_that_no_sample_fits_stays_exact(auto):
    job = auto.build(dims={"tokens": [16, 32, 48]}, inputs=[sample(1), sample(2, tokens=48)])
    assert [auto.in_int8(n) for n in range(3)] == [[False] * 4, ALL_BUT_THE_SECOND, ALL_BUT_THE_SECOND]
    assert job.variants[1].mix == job.variants[2].mix and job.variants[1].mix.samples == 2
    assert any(
        "exact, because none of the job's inputs fits it" in line
        for line in build_summary(auto.report, auto.out)
    )


@pytest.mark.slow
def test_a_worker_that_may_see_the_weights_searches(auto, monkeypatch):
    monkeypatch.setattr(placing.Placing, "_can_measure_here", never)
    job = auto.build(
        options={"share_weights": True},
        address="head:1",
    )
    assert auto.in_int8() == ALL_BUT_THE_SECOND and auto.searches == 1 and not job.driver_tasks


@pytest.mark.parametrize(
    ("given", "lacks"),
    [
        ({"inputs": []}, "needs sample inputs"),
        ({"expect": {"max_fallback_nodes": 0}}, "needs an accuracy gate"),
    ],
)
def test_without_samples_or_a_gate_nothing_starts(tmp_path, given, lacks):
    auto = Auto(tmp_path, tmp_path / "cache")
    with pytest.raises(UsageError, match=f'job "model" has precision=auto, which {lacks}'):
        auto.build(**given)
    assert not auto.out.exists() and not auto.cache.exists()


def test_a_plan_lists_the_shards_of_every_precision(auto, tmp_path):
    settings = {"options": OPTIONS, "expect": {"tolerance": 1}}
    for cache, origin in ((auto.cache, "cached"), (tmp_path / "cold", "pending")):
        shards = farm.plan(auto.model, cache=cache, **settings).jobs[0].variants[0].shards
        assert {shard.origin for shard in shards} == {origin}
        assert {shard.key.get("precision") for shard in shards} >= {None, "int8"}


@pytest.mark.skipif(CHROMIUM is None, reason="no chromium on PATH")
def test_the_page_shows_each_cluster_and_each_mix(first):
    mix = first.job.variants[0].mix
    with chromium() as browser:
        reader = Reader(browser, "mouse").open(first.out / "report.html")
        assert reader.texts(".mix .chips button") == [f"{n} {each}" for n, each in enumerate(mix.chosen)]
        assert reader.find(".trial").count() == len(mix.trials) and reader.find(".plot .limit").count() == 1
        chosen, limit = (reader.find(each).bounding_box() for each in (".trial.compiled", ".plot .limit"))
        assert chosen["y"] >= limit["y"] - 1
        reader.choose(reader.find(".mix .chips button").first)
        assert reader.facts()["Precision"] == "int8"
        reader.close_panel()
        reader.unfold()
        assert (reader.flaws(), reader.flaws(390), reader.complaints) == ([], [], [])


@pytest.mark.slow
def test_with_padding(auto):
    save_model(auto.model, masked=True)
    mask = (np.arange(32) < np.arange(4, 36, 4)[:, None]).astype(np.int64)
    job = auto.build(padding="mask", inputs=[sample(1) | {"mask": mask}])
    assert auto.in_int8() == ALL_BUT_THE_SECOND and job.variants[0].accuracy.relative_error < BUDGET


@pytest.mark.slow
def test_a_target_that_nothing_runs_stays_exact_and_misses_its_gate(auto):
    host, other = auto.build(targets=["host", OTHER_CPU]).variants
    assert "int8" in host.mix.chosen and {shard.precision for shard in other.shards} == {"exact"}
    assert "could not be run" in other.mix.skipped and "cannot be measured" in auto.job.error


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs two targets that run here")
def test_each_of_two_machines_searches_for_the_target_that_it_can_run(auto, monkeypatch):
    async def route(*_):
        return [frozenset(), None]

    monkeypatch.setattr(placing.Placing, "_route", route)
    monkeypatch.setattr(placing.Placing, "_can_measure_here", never)
    for module in (measure, variants):
        monkeypatch.setattr(module, "why_not_here", lambda each: "no" if each.target.name == "host" else None)
    prelude = (
        "from farm.mixing import variants; from farm.verifying import measure\n"
        "measure.why_not_here = variants.why_not_here = lambda each: None if each.target.name == 'host' else 'no'"
    )
    job = auto.build(
        targets=["host", "x86-64-v3"], options={"share_weights": True}, address="head:1", prelude=prelude
    )
    assert auto.searches == 2 and [each.task for each in job.driver_tasks] == ["search", "verify"]
    assert auto.in_int8(0) == auto.in_int8(1) == ALL_BUT_THE_SECOND
    assert (auto.bundle / "weights.irpa").stat().st_size < 0.5 * auto.model.stat().st_size
