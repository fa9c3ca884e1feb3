"""`trace.json`, in the Trace Event format that Perfetto opens: a process a host, and a thread a slot."""

import json
from collections.abc import Iterator
from typing import Any

from farm.reporting.report import Report

_DRIVER = 1


def report_trace(report: Report) -> bytes:
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": list(_events(report))}).encode()


def _events(report: Report) -> Iterator[dict[str, Any]]:
    records = report.core_usage.records
    origin = min([report.start, *(record.start for record in records)])  # A worker's clock may be behind.

    def span(
        name: str, kind: str, pid: int, tid: int, start: float, end: float, **args: Any
    ) -> dict[str, Any]:
        first, last = (round((moment - origin) * 1e6) for moment in (start, end))
        place = {"pid": pid, "tid": tid, "ts": first, "dur": last - first}
        return {"ph": "X", "name": name, "cat": kind, **place, "args": args}

    yield _name("process", _DRIVER, _DRIVER, "driver")
    # Perfetto takes processes and threads from one range of numbers.
    numbers: dict[tuple[str, str], int] = {}

    def number(kind: str, name: str) -> int:
        return numbers.setdefault((kind, name), _DRIVER + 1 + len(numbers))

    for job in report.jobs:
        lane = number("job", job.name)
        yield _name("thread", _DRIVER, lane, job.name)
        yield span(job.name, "job", _DRIVER, lane, job.start, job.end, status=job.status)
    for host in sorted({record.host for record in records}):
        yield _name("process", number("host", host), number("host", host), host)
    for host, slot in sorted({(record.host, record.slot) for record in records}):
        yield _name("thread", number("host", host), number("slot", slot), slot)
    for record in records:
        yield span(
            f"{record.task} {record.shard[:12]}",
            record.task,
            number("host", record.host),
            number("slot", record.slot),
            **record.model_dump(exclude={"task", "host", "slot"}),
        )


def _name(kind: str, pid: int, tid: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}
