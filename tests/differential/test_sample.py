"""A few of the fuzzer's graphs, and proof that it notices faults. `make test-differential` runs it in full."""

import numpy as np
import pytest

from tests.differential.graphs import generate
from tests.differential.trial import Trial
from tests.harness.local_workers import local_workers

PASSES_ALONE = {"fuel": 0}


@pytest.fixture(autouse=True)
def workers():
    with np.errstate(all="ignore"), local_workers():
        yield


def graphs(first, count):
    return [generate(seed) for seed in range(first, first + count)]


def test_a_seed_gives_one_graph_however_many_shadows_judge_it():
    for seed in range(5):
        assert generate(seed).model == generate(seed, shadows=8).model


def test_compiled_graphs_agree_with_onnxruntime(tmp_path):
    trial = Trial(tmp_path)
    assert trial.findings(graphs(20, 4)) == []
    assert trial.counts["compiled nodes"] > trial.counts["nodes"] / 2


@pytest.mark.parametrize("first", [0, 40, 160])
def test_folded_graphs_agree_with_onnxruntime(tmp_path, first):
    assert Trial(tmp_path, PASSES_ALONE).findings(graphs(first, 20)) == []


def test_a_wrong_fold_and_a_pass_that_fails_are_found(tmp_path, monkeypatch):
    def drop_negation(node, *_):
        return node.inputs[0] if node.op_type == "Neg" else None

    negating = next(g for g in map(generate, range(100)) if g.model.graph.node[-1].op_type == "Neg")
    monkeypatch.setattr("passes.folding.fold.passed_on", drop_negation)
    (finding,) = Trial(tmp_path, PASSES_ALONE).findings([negating])
    assert (finding.kind, finding.detail.split()[0]) == ("wrong", "Neg")
    monkeypatch.setattr("passes.folding.fold.passed_on", lambda *_: 1 / 0)
    findings = Trial(tmp_path, PASSES_ALONE).findings(graphs(0, 2))
    assert [(each.kind, each.seeds) for each in findings] == [("last resort", (0,)), ("last resort", (1,))]
