"""The bisection, with a worker that fails on the ops that a test chooses."""

import random
from functools import partial
from unittest.mock import Mock

import onnx
import onnx_ir as ir
import pytest

from farm.building.plans.planning import plan_variant
from farm.events import ShardEnded, ShardsFound
from farm.model.skeleton import read_skeleton
from farm.model.source import Source
from farm.targets import resolve_target
from passes.shapes import ShapeAnalysis
from passes.shards import encapsulate
from tests.farm.compiling.scripted import Scripted
from tests.harness.building import parse
from tests.harness.fake_worker import fails, ops
from workers.messages.results import Failure
from workers.planning.cutting.bisect import Bisection

SOUND = ["Abs", "Neg", "Exp", "Log", "Cos", "Tan", "Erf", "Sqrt", "Tanh", "Ceil", "Floor", "Sign"]


class Splitter(Scripted):
    def settle(self, script, *clusters):
        """Each cluster is a chain of ops. Gives its parts as "Abs Neg", or "!Sin" for a node that fails."""
        chain = [(f"c{number}.", op) for number, cluster in enumerate(clusters) for op in cluster]
        body = " ".join(f'["{scope}{n}"] v{n + 1} = {op}(v{n})' for n, (scope, op) in enumerate(chain))
        path = self.cache.with_name("model.onnx")
        onnx.save(parse(f"g (float[2] v0) => (float[2] v{len(chain)}) {{ {body} }}"), path)
        skeleton, host = read_skeleton(Source.find(str(path))), resolve_target("host")
        scopes = {scope: [f"{scope}*"] for scope, _ in chain}
        options = {"max_retries": 0, "min_cluster_size": 1, "find_repeats": False, "scopes": scopes}
        self.made = self.run(lambda tasks: plan_variant(tasks, skeleton, {}, {}, host), script, **options)
        assert [node.op for notes in self.made.notes for node in notes.nodes] == [op for _, op in chain]
        parts = {scope: [] for scope in scopes}
        for step, notes in self.made.steps():
            for nodes in [notes.nodes] if step.is_compiled else [[node] for node in notes.nodes]:
                written = "!" * (not step.is_compiled) + " ".join(node.op for node in nodes)
                parts[nodes[0].name.rstrip("0123456789")].append(written)
        return list(parts.values())

    @property
    def reasons(self):
        return [notes.nodes[0].why for notes in self.made.notes]


@pytest.fixture
def splitter(tmp_path):
    return Splitter(tmp_path / "cache")


def on_sin(kind="crashed", *, pointing=False):
    def script(request):
        if "Sin" in ops(request):
            return fails(kind, culprit=ops(request).index("Sin") if pointing else None)
        return None

    return script


def test_a_sound_cluster_stays_whole(splitter):
    assert splitter.settle(on_sin(), ["Abs", "Neg"]) == [["Abs Neg"]]
    assert len(splitter.requests) == 1 and "IREE" not in splitter.reasons[0]


def test_only_the_failing_node_is_lost_and_the_others_know_why(splitter):
    assert splitter.settle(on_sin("mismatch"), ["Abs", "Neg", "Sin", "Exp"]) == [["Abs Neg", "!Sin", "Exp"]]
    assert all("gave a mismatch" in reason for reason in splitter.reasons)


def test_a_node_that_the_compiler_points_at_is_cut_out_in_one_step(splitter):
    (parts,) = splitter.settle(on_sin(pointing=True), [*SOUND[:5], "Sin", *SOUND[5:]])
    assert parts == [" ".join(SOUND[:5]), "!Sin", " ".join(SOUND[5:])]
    assert len(splitter.requests) == 4


@pytest.mark.parametrize("culprit", [0, 99])
def test_a_wrong_hint_only_costs_compiles(splitter, culprit):
    (parts,) = splitter.settle(
        lambda r: fails("refused", culprit=culprit) if "Sin" in ops(r) else None, [*SOUND[:3], "Sin"]
    )
    assert [part for part in parts if "!" in part] == ["!Sin"]


def test_nodes_that_fail_only_together_are_all_compiled_apart(splitter):
    def script(request):
        return fails("mismatch") if {"Abs", "Neg"} <= set(ops(request)) else None

    assert splitter.settle(script, ["Abs", "Neg"]) == [["Abs", "Neg"]]


def test_the_uses_of_one_shard_are_split_alike_and_compiled_once(splitter):
    block = ["Abs", "Sin", "Neg"]
    assert splitter.settle(on_sin(), block, block, block) == [["Abs", "!Sin", "Neg"]] * 3
    assert len({request.key for request in splitter.requests}) == len(splitter.requests) == 5


@pytest.mark.parametrize(
    ("kind", "is_cached"), [("crashed", True), ("timed_out", False), ("internal", False)]
)
def test_cuts_may_be_kept_only_if_the_compilers_verdicts_made_them(splitter, kind, is_cached):
    cluster = ["Abs", "Neg"]
    splitter.settle(lambda request: fails(kind) if request.shard.nodes > 1 else None, cluster)
    assert (splitter.made.may_be_cached, len(splitter.warnings)) == (is_cached, not is_cached)
    assert splitter.settle(on_sin(), cluster) == [cluster if is_cached else ["Abs Neg"]]


@pytest.mark.parametrize("seed", range(6))
def test_exactly_the_failing_nodes_are_found_in_few_compiles(splitter, seed):
    draw = random.Random(seed)
    cluster = draw.choices(SOUND, k=draw.randint(20, 48))
    bad = sorted(draw.sample(range(len(cluster)), draw.randint(1, 2)))
    for place in bad:
        cluster[place] = "Sin"
    (parts,) = splitter.settle(on_sin(pointing=seed % 2), cluster)
    assert [part for part in parts if "!" in part or "Sin" in part] == ["!Sin"] * len(bad)
    assert len(splitter.requests) <= 1 + 2 * len(bad) * len(cluster).bit_length()
    found = sum(event.count for event in splitter.events if isinstance(event, ShardsFound))
    assert found == sum(isinstance(event, ShardEnded) for event in splitter.events)


def test_indices_that_the_check_could_not_reach_are_cut_off_from_their_reader():
    model = ir.from_onnx_text(
        """<ir_version: 10, opset_import: ["" : 21]> g (float[9] x, int64[2] i) => (float[2] y) {
            a = Exp(x)  j = Abs(i)  k = Mul(j, j)  b = Gather(a, k)  y = Neg(b)
        }"""
    )
    outcomes = {}
    bisection = Bisection([list(model.graph)], partial(encapsulate, model, ShapeAnalysis(model)), outcomes)
    (whole,) = bisection.unsettled()
    culprit = [node.op_type for node in whole.nodes].index("Gather")
    outcomes[whole.shard.digest] = Mock(failure=Failure(kind="unchecked", message="", culprit=culprit))
    parts = [[node.op_type for node in use.nodes] for use in bisection.unsettled()]
    assert parts == [["Abs", "Mul"], ["Exp", "Gather", "Neg"]]
