"""Reports to look at: of real builds, and one made up at a size that no test could build."""

import random
from unittest import mock

import numpy as np
import onnx
import yaml

import farm
from farm.reporting.report import (
    Accuracy,
    Agreement,
    ClusterReport,
    CoreRecord,
    Fallback,
    LiveTensor,
    pack_members,
)
from tests.harness.building import parse
from tests.harness.layers import layered_model
from tests.harness.local_workers import local_workers
from tests.releases.stored import RELEASED

MARKUP = """</script><img src=x onerror="console.log('run')"><!-- &amp; \\ %(style)b \u2028é"""
MARKED_JOB = """<marquee>"it's" &lt;"""
FIRST_RELEASE = RELEASED / "build" / "report.json"
DEPTH = 150
COPIES = 14

_LAYERED = {"dims": {"batch": 1}, "options": {"opt_out": ["Softmax"]}}
SMALL = [
    {**_LAYERED, "name": MARKED_JOB, "model": "marked.onnx", "dims": {f"dim{MARKUP}": 1}},
    {**_LAYERED, "name": "plain", "model": "plain.onnx"},
]
FAILING = [
    {**SMALL[1], "name": "timed", "expect": {"max_latency_ratio": 1e6}},
    {**SMALL[1], "name": "gated", "expect": {"max_fallback_nodes": 3, "allowed_fallback_ops": ["Softmax"]}},
    {"name": "damaged", "model": "damaged.onnx"},
    {**SMALL[1], "name": "strict", "options": {"opt_out": ["Softmax"], "fallback": False}},
]
TUNED = [{"model": "product.onnx", "options": {"tuning": "tune"}}]
LARGE = [
    {**_LAYERED, "model": "deep.onnx"},
    *({**_LAYERED, "name": f"copy-{n}", "model": "plain.onnx"} for n in range(COPIES)),
]


def save_models(folder):
    """Each layer of the layered ones is one shard, and then a Softmax that the jobs opt out."""
    marked = layered_model()
    for node in marked.graph.node:
        node.name += MARKUP
    for port in (*marked.graph.input, *marked.graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = f"dim{MARKUP}"
    product = parse("g (float[4,16] x) => (float[4,16] y) { y = MatMul(x, w) }")
    product.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(16, dtype=np.float32), "w"))
    models = {"marked": marked, "plain": layered_model(), "deep": layered_model(DEPTH), "product": product}
    for name, model in models.items():
        onnx.save(model, folder / f"{name}.onnx")
    (folder / "damaged.onnx").write_text("not a model")


def build(folder, name, jobs):
    manifest = folder / f"{name}.yaml"
    manifest.write_text(yaml.safe_dump({"options": {"min_cluster_size": 1}, "jobs": jobs}))
    with local_workers(2), mock.patch("farm.measuring.latency.SECONDS", 0.05):
        return farm.build(manifest, output=folder / name, cache=folder / "cache")


def changed(record, **fields):
    return record.model_copy(update=fields)


def doubtful(report):
    """The first job, which was timed, with a variant for each outcome of the check and of the race."""
    job = report.jobs[0]
    (plain,) = job.variants
    races = {
        "unchecked": (1.5, 0.1),
        "partly_checked": (0.97, 0),
        "passed_on_host": (0.8, 0.15),
        "passed": (0.5, 0.1),
    }
    far = Accuracy(reference="a/float.onnx", relative_error=0.25, generated_inputs=True, host="h", detail="")
    near = Agreement(ok=True, largest_error=1, relative_error=2e-7, detail="")
    errors = [
        {"verified": near, "accuracy": far},
        {"verified": changed(near, by_gates=True), "accuracy": changed(far, reference=None)},
        {"accuracy": changed(far, relative_error=None, detail="not measured")},
        {"verified": changed(near, relative_error=None)},
    ]
    variants = [
        changed(
            plain,
            **errors[number],
            dims={"batch": number},
            shards=tuple(changed(shard, check=check, key={"boundary": check}) for shard in plain.shards),
            latency=changed(
                plain.latency,
                seconds=seconds,
                spread_seconds=spread,
                onnxruntime_seconds=1.0,
                onnxruntime_spread_seconds=spread,
            ),
        )
        for number, (check, (seconds, spread)) in enumerate(races.items())
    ]
    return changed(report, jobs=(changed(job, variants=tuple(variants)),))


def vast():
    """100 jobs, with 3,000 tasks on 1,000 slots. job-42 has 20,000 clusters in no order, and a dynamic peak."""
    report = farm.Report.model_validate_json(FIRST_RELEASE.read_bytes())
    job, chance = report.jobs[0], random.Random(0)
    plain = job.variants[0]
    shard = plain.shards[0]
    graph = [
        ClusterReport(shard=None if n % 2 else shard.digest, nodes=1, after=(n - 1, n // 2) if n else ())
        for n in range(20_000)
    ]
    fallbacks = [Fallback(node=f"n{n}", op=f"Op{chance.randrange(999)}", reason="no") for n in range(10_000)]
    live = (LiveTensor(name="large", bytes=400), LiveTensor(name="small", bytes=100))
    tangled = changed(
        plain,
        shared_dims=("length",),
        graph=tuple(graph),
        fallbacks=tuple(fallbacks),
        members=pack_members([[(f"c{n}", "Relu")] for n in range(20_000)]),
        memory=changed(plain.memory, estimated_peak_bytes=None, live_at_peak=live),
    )
    jobs = [
        changed(job, name=f"job-{n}", variants=(tangled if n == 42 else plain,), end=report.start + 9)
        for n in range(99)
    ]
    jobs.append(changed(job, name="last", status="failed", error=MARKUP, variants=()))

    def record(n):
        task, slot = ("plan", "compile", "link")[n // 1000], n % 1000
        start = report.start + 3 * (n // 1000) + chance.random()
        return CoreRecord(
            **{"job": f"job-{slot % 99}", "target": plain.target, "task": task},
            **(
                {"shard": shard.digest, "recipe": shard.recipe}
                if task == "compile"
                else {"shard": "", "recipe": ""}
            ),
            **{"host": f"h{slot // 50}", "slot": f"h{slot // 50}/{slot % 50}", "threads": 1},
            start=start,
            end=start + (2 if task == "compile" else 0.5) * chance.random(),
            cpu_seconds=0.1,
            peak_memory_bytes=10**8,
            pass_times={task: 0.1},
        )

    usage = changed(report.core_usage, slots=1000, records=tuple(map(record, range(3000))))
    return changed(report, jobs=tuple(jobs), core_usage=usage, end=report.start + 9)
