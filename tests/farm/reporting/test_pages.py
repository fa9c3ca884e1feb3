"""The page and the trace, for a real build whose names hold markup, and for that report blown up."""

import itertools
import json
import random
import re

import pytest

from farm.reporting.pages.html import report_page
from farm.reporting.pages.trace import report_trace
from farm.reporting.report import ClusterReport, Fallback
from tests.building import Lab
from tests.farm.reporting.browser import CHROMIUM, visit
from tests.layers import layered_model

MARKUP = """</script><img src=x onerror="console.log('run')"><!-- &amp; \\ %(style)b \u2028é"""
JOB = """<marquee>"it's" &lt;"""


@pytest.fixture(scope="module")
def built(tmp_path_factory, ray_address):
    """Four layers, each of them one shard and then a Softmax that falls back."""
    model = layered_model()
    for node in model.graph.node:
        node.name += MARKUP
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = f"dim{MARKUP}"
    lab = Lab(tmp_path_factory.mktemp("pages"), ray_address)
    built = lab.build(lab.save(model, JOB), dims={f"dim{MARKUP}": 1}, opt_out=["Softmax"])
    assert built.report.ok, built.report.jobs[0].error
    return built


def large(report):
    """100 jobs on 1,000 slots. One has failed, and one has 20,000 nodes that fall back in no order."""
    (job,), (record,) = report.jobs, report.core_usage.records
    chance, (variant,) = random.Random(0), job.variants
    cached = (variant.shards[0].model_copy(update={"origin": "cached", "compile_seconds": 0.01}),)
    plain = variant.model_copy(update={"shards": cached})
    shard = variant.shards[0].model_copy(update={"digest": "f" * 64, "uses": 10_000, "compile_seconds": 0.01})
    graph = [
        ClusterReport(shard=None if n % 2 else shard.digest, nodes=1, after=(n - 1, n // 2) if n else ())
        for n in range(20_000)
    ]
    fallbacks = [Fallback(node=f"n{n}", op=f"Op{chance.randrange(999)}", reason="no") for n in range(10_000)]
    vast = plain.model_copy(update={"shards": (shard,), "graph": tuple(graph), "fallbacks": tuple(fallbacks)})
    jobs = [
        job.model_copy(update={"name": f"job-{n}", "variants": (vast if n == 42 else plain,)})
        for n in range(99)
    ]
    jobs.append(job.model_copy(update={"name": "last", "status": "failed", "error": MARKUP, "variants": ()}))
    records = [
        record.model_copy(
            update={"job": f"job-{n % 99}", "host": f"h{n // 50}", "slot": f"h{n // 50}/{n % 50}"}
        )
        for n in range(1000)
    ]
    usage = report.core_usage.model_copy(update={"records": tuple(records)})
    return report.model_copy(update={"jobs": tuple(jobs), "core_usage": usage})


@pytest.fixture(scope="module")
def seen(built, tmp_path_factory):
    if CHROMIUM is None:
        pytest.skip("no chromium on PATH")
    idle = built.report.core_usage.model_copy(update={"records": (), "hosts": ()})
    bare = built.report.model_copy(update={"jobs": (), "core_usage": idle, "pass_times": {}})
    pages = {
        "real": (built.bundle.parent / "report.html").read_bytes(),
        "large": report_page(large(built.report).model_dump_json().encode()),
        "bare": report_page(bare.model_dump_json().encode()),
    }
    return visit(pages, tmp_path_factory.mktemp("browser"))


def test_names_stay_text(seen):
    page = seen["real"]["unfolded"]
    assert page["jobs"] == [JOB]
    assert f"layer0/Softmax{MARKUP}" in page["text"]
    assert f"dim{MARKUP}=1" in page["text"]
    assert not {"img", "marquee", "script"} & set(page["tags"])


def test_repeats_are_folded_and_fallbacks_marked(seen, built):
    page = seen["real"]["opening"]
    assert page["boxes"] == [f"{built.variant.shards[0].digest[:6]} · 4 nodes", "fallback · 1 node"]
    assert (page["repeats"], page["fallbacks"]) == (["\N{MULTIPLICATION SIGN} 4"], ["Softmax"])
    assert (page["tiles"]["compiles"], page["tiles"]["outside"], page["tasks"]) == ("1", "4", 1)


def test_a_shard_that_jobs_share_saves_time_once(seen):
    tiles = seen["large"]["opening"]["tiles"]
    assert tiles["cache"] == "≈ 10 ms"
    assert tiles["repeats"] == f"≈ {(98 * 4 - 1 + 9_999) / 100:.1f} s"


def test_a_large_report_opens_small_with_failures_first_and_can_be_searched(seen):
    opening, unfolded = seen["large"]["opening"], seen["large"]["unfolded"]
    assert (len(opening["jobs"]), opening["jobs"][0], opening["tasks"]) == (100, "last", 1000)
    assert MARKUP in opening["text"]
    assert opening["elements"] < 5_000
    assert unfolded["jobs"] == ["job-42"]
    assert 800 <= len(unfolded["boxes"]) < 900


def test_no_page_shows_a_missing_value_or_scrolls_sideways(seen):
    for name, moment in itertools.product(seen, ("opening", "unfolded")):
        assert not re.search("undefined|NaN|null|Infinity|object Object", seen[name][moment]["text"])
        assert not seen[name][moment]["overflows"]


def test_the_page_holds_the_report_and_names_no_address(built):
    page = (built.bundle.parent / "report.html").read_text()
    held = re.search('id="report">(.*?)</script>', page, re.DOTALL)[1]
    assert json.loads(held) == json.loads((built.bundle.parent / "report.json").read_bytes())
    assert re.findall(r"https?://[\w./]+", page) == ["http://www.w3.org/2000/svg"]


def test_the_trace_has_a_named_lane_for_each_job_and_slot(built):
    assert (built.bundle.parent / "trace.json").read_bytes() == report_trace(built.report)
    report = large(built.report)
    events = json.loads(report_trace(report))["traceEvents"]
    hosts = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    lanes = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    spans = [e for e in events if e["ph"] == "X"]
    assert [(hosts[e["pid"]], lanes[e["pid"], e["tid"]]) for e in spans] == [
        *(("driver", job.name) for job in report.jobs),
        *((record.host, record.slot) for record in report.core_usage.records),
    ]
    record = report.core_usage.records[-1]
    assert spans[-1]["ts"] == pytest.approx((record.start - report.start) * 1e6, abs=1)
    assert spans[-1]["dur"] == pytest.approx((record.end - record.start) * 1e6, abs=2)
