"""trace.json, read as JSON and by Perfetto's own trace processor."""

import json

import pytest

from farm.output.ownership import REPORT_FILES, TRACE
from farm.reporting.pages.trace import report_trace
from farm.reporting.report import DriverTask
from tests.farm.reporting import reports
from tests.farm.reporting.perfetto_engine import ask_perfetto
from tests.farm.reporting.reports import changed

SLICES = """
    select process.name as host, thread.name as lane, slice.name as name, ts / 1000 as start, dur / 1000 as took,
      extract_arg(slice.arg_set_id, 'args.cpu_seconds') as cpu
    from slice join thread_track on track_id = thread_track.id join thread using (utid) join process using (upid)
"""
FAULTS = "select name, value from stats where value > 0 and severity in ('error', 'data_loss')"


@pytest.fixture(scope="module")
def vast():
    """With two more tasks, which overlap on one slot, by a clock that is behind the driver's, and a benchmark."""
    report = reports.vast()
    records = report.core_usage.records
    early = (changed(records[0], start=report.start - 3 + n, end=report.start - 1 + n) for n in (0, 1))
    bench = DriverTask(task="bench", start=report.start + 7, end=report.start + 8)
    jobs = (changed(report.jobs[0], driver_tasks=(bench,)), *report.jobs[1:])
    return changed(report, jobs=jobs, core_usage=changed(report.core_usage, records=(*records, *early)))


def expected_slices(report):
    records = report.core_usage.records
    origin = min(report.start, *(record.start for record in records))

    def times(span):
        start, end = (round((moment - origin) * 1e6) for moment in (span.start, span.end))
        return start, end - start

    jobs = [("driver", job.name, job.name, *times(job), None) for job in report.jobs]
    jobs += [
        ("driver", job.name, f"{task.task} {job.name}", *times(task), None)
        for job in report.jobs
        for task in job.driver_tasks
    ]
    tasks = [
        (
            r.host,
            r.slot,
            f"{r.task} {r.job if r.task in ('plan', 'link') else r.shard[:12]}",
            *times(r),
            r.cpu_seconds,
        )
        for r in records
    ]
    return sorted(jobs + tasks)


def test_each_job_and_task_is_a_slice_in_a_named_lane_where_none_overlap(vast):
    events = json.loads(report_trace(vast))["traceEvents"]
    hosts = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    lanes = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    spans = [e for e in events if e["ph"] == "X"]
    found = [
        (hosts[e["pid"]], lanes[e["tid"]], e["name"], e["ts"], e["dur"], e["args"].get("cpu_seconds"))
        for e in spans
    ]
    assert sorted(found) == expected_slices(vast)
    assert len(lanes) == 100 + 1000 + 1 and not hosts.keys() & lanes.keys()
    assert {e["cat"] for e in spans if {"shard", "recipe"} & e["args"].keys()} == {"compile"}


def test_a_trace_of_nothing_is_json_and_a_later_build_knows_it(vast, tmp_path):
    empty = changed(vast, jobs=(), core_usage=changed(vast.core_usage, records=()))
    assert len(json.loads(report_trace(empty))["traceEvents"]) == 1
    for report in (empty, vast):
        (tmp_path / TRACE).write_bytes(report_trace(report))
        assert REPORT_FILES[TRACE](tmp_path / TRACE)


@pytest.mark.slow
def test_perfetto_finds_every_slice_and_no_fault(vast, tmp_path):
    reports.save_models(tmp_path)
    real = reports.build(tmp_path, "real", [*reports.SMALL, *reports.TUNED])
    for report, trace in ((real, (tmp_path / "real" / TRACE).read_bytes()), (vast, report_trace(vast))):
        slices, faults = ask_perfetto(trace, SLICES, FAULTS)
        assert faults == []
        for found, expected in zip(sorted(slices), expected_slices(report), strict=True):
            assert found == pytest.approx(expected, abs=1e-9)


@pytest.mark.slow
def test_perfetto_reports_a_faulty_trace():
    trace = json.dumps({"traceEvents": [{"ph": "X", "name": "no time", "pid": 1, "tid": 1}]}).encode()
    assert ask_perfetto(trace, FAULTS) != [[]]
