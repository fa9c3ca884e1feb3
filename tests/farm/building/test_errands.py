"""Planning and linking on the workers: the same bundles as on the driver, and no weight leaves it."""

import zlib

import msgpack
import numpy as np
import pytest

from farm.compiling import driver_context as context
from farm_runtime.errors import UsageError
from tests.farm.model.test_weights_stay_out import FEEDS, fine_tune, gated
from tests.harness.building import Lab, parse
from tests.harness.fake_ray import LostError
from tests.harness.local_workers import _Worker
from workers.planning.protocol.messages import PlanRequest

FORGETFUL = "from workers.tasks import plan_task; plan_task._MOST_PAUSED = 0"
REFUSES_SIN = """
from workers.messages.results import Failure
from workers.tasks.compile_step import CompileStep
run, refusal = CompileStep.run, Failure(kind="refused", message="planted")
CompileStep.run = lambda step: refusal if b"Sin" in step.request.shard.graph else run(step)
"""


@pytest.fixture
def sent(monkeypatch):
    """From here on every plan and link goes to a worker. Gives all that the workers get."""
    payloads, ask = [], _Worker.ask

    def noted(worker, payload):
        message = msgpack.unpackb(payload)
        is_plan = message["kind"] == "plan"
        payloads.append(
            payload + (zlib.decompress(PlanRequest.unpack(message["request"]).graph) if is_plan else b"")
        )
        return ask(worker, payload)

    monkeypatch.setattr(_Worker, "ask", noted)
    monkeypatch.setattr(context.DriverContext, "farms_out", lambda self, errand: self.compiling)
    return payloads


def tasks_of(built):
    return {record.task for record in built.report.core_usage.records}


def files_of(built):
    return {
        file.name: file.read_bytes() for file in built.bundle.iterdir() if file.suffix in (".json", ".vmfb")
    }


@pytest.mark.parametrize("prelude", [REFUSES_SIN, REFUSES_SIN + FORGETFUL], ids=["one worker", "any worker"])
def test_workers_make_what_the_driver_would(tmp_path, request, prelude):
    text = gated(0.7, 1.3, 1.9).replace("y = Slice(x3,", "s = Sin(x3) t = Abs(s) y = Slice(t,")
    lab = Lab(tmp_path, prelude=prelude)
    own = lab.build(text)
    expected = files_of(own)
    assert tasks_of(own) == {"compile"} and own.fallback_ops == ["Sin"]
    lab.cache.rename(tmp_path / "earlier cache")
    lab.output.rename(tmp_path / "earlier output")
    request.getfixturevalue("sent")
    farmed = lab.build(own.model)
    assert tasks_of(farmed) == {"plan", "compile", "link"}
    assert files_of(farmed) == expected and len(expected) > 2
    assert "load_graph" not in lab.build(own.model).report.pass_times


@pytest.mark.parametrize("kind", ["tensors", "scalars"])
def test_no_weight_reaches_a_worker_that_plans(lab, sent, kind):
    if kind == "tensors":
        model, weights = fine_tune(0)
        built = lab.build(model, opt_out="Sub")
    else:
        weights = np.float32([[0.713], [1.377], [1.931]])
        built = lab.build(
            gated(*weights[:, 0]), scopes={f"layer{n}": f"*{n}" for n in range(3)}, opt_out="Slice"
        )
    built.assert_agrees(FEEDS if kind == "tensors" else {"x0": FEEDS["x"] / 8})
    assert "plan" in tasks_of(built)
    everything = b"".join(sent)
    assert [array for array in weights if array.nbytes >= 4 and array.tobytes()[:8] in everything] == []


@pytest.mark.parametrize("kind", ["computed from a weight", "in an attribute"])
def test_a_plan_that_reads_weights_is_made_on_the_driver(lab, sent, kind):
    w = np.float32([0.713, -1.377])
    if kind == "in an attribute":
        node = f"y = ai.onnx.ml.Scaler<offset = [0.0, 0.0], scale = [{w[0]}, {w[1]}]>(x)"
    else:
        node = f"w = Constant<value = float[2] {{{w[0]}, {w[1]}}}>()\n v = Abs(w)\n y = Add(x, v)"
    built = lab.build(parse(f"g (float[2] x) => (float[2] y) {{ {node} }}", ai_onnx_ml=3), opt_out="*")
    built.assert_agrees({"x": w})
    assert bool(sent) == (kind != "in an attribute")
    assert w[:1].tobytes() not in b"".join(sent)


def test_an_error_in_planning_names_its_file_and_its_place(lab, sent):
    with pytest.raises(UsageError, match=r"model\.onnx with n=3: .*Add"):
        lab.build("g (float[n] x, float[2] z) => (float[?] y) { y = Add(x, z) }", dims={"n": 3})
    assert sent


def test_the_driver_does_what_keeps_losing_its_worker(lab, sent, monkeypatch):
    ask = _Worker.ask

    def ask_for_shards_only(worker, payload):
        if b"\xa4kind\xa5shard" not in payload:
            raise LostError("planted")
        return ask(worker, payload)

    monkeypatch.setattr(_Worker, "ask", ask_for_shards_only)
    built = lab.build(gated(0.7))
    built.assert_agrees({"x0": FEEDS["x"] / 8})
    assert tasks_of(built) == {"compile"} and any("plan model" in warning for warning in built.warnings)


def test_a_batch_goes_to_the_workers_after_its_first_few_variants(lab, monkeypatch):
    monkeypatch.setattr(context, "_KEPT_ERRANDS", 1)
    monkeypatch.setattr(context, "LEAST_IN_FLIGHT", 1)
    text = "g (float[2] x, int64 k) => (float[2] y) { c = Cast<to = 1>(k) y = Pow(x, c) }"
    built = lab.build(text, pins={"k": [2, 3, 4]})
    errands = [record.task for record in built.report.core_usage.records if record.task == "link"]
    assert "plan" in tasks_of(built) and len(errands) == built.report.links - 1 > 0
    built.assert_agrees(*({"x": np.float32([2, 3]), "k": np.array(k)} for k in (2, 3, 4)))
