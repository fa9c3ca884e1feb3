"""`trace.json`, in the Trace Event format that Perfetto opens: a process a host, and a thread a slot."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import to_json

from farm.reporting.report import CoreRecord, Report

_DRIVER = 1
_SHOWN_BY_THE_LANE = ("task", "host", "slot")

Event = dict[str, Any]


def report_trace(report: Report) -> bytes:
    # A later build knows the file by these first bytes. pydantic writes the rest, which is faster.
    head = json.dumps(
        {"displayTimeUnit": "ms", "traceEvents": [_name("process", _DRIVER, _DRIVER, "driver")]}
    )
    events = to_json(list(_events(report)))[1:-1]
    return b"".join((head.removesuffix("]}").encode(), b"," if events else b"", events, b"]}"))


def _events(report: Report) -> Iterator[Event]:
    records = report.core_usage.records
    origin = min([report.start, *(record.start for record in records)])  # A worker's clock may be behind.
    numbers = itertools.count(_DRIVER + 1)  # Perfetto takes processes and threads from one range.

    def span(name: str, kind: str, pid: int, tid: int, start: float, end: float, args: Event) -> Event:
        first, last = round((start - origin) * 1e6), round((end - origin) * 1e6)
        return {
            "ph": "X",
            "name": name,
            "cat": kind,
            "pid": pid,
            "tid": tid,
            "ts": first,
            "dur": last - first,
            "args": args,
        }

    for job, tid in zip(report.jobs, numbers, strict=False):
        yield _name("thread", _DRIVER, tid, job.name)
        yield span(job.name, "job", _DRIVER, tid, job.start, job.end, {"status": job.status})
        for task in job.driver_tasks:
            yield span(f"{task.task} {job.name}", task.task, _DRIVER, tid, task.start, task.end, {})
    hosts = dict(zip(sorted({record.host for record in records}), numbers, strict=False))
    for host, pid in hosts.items():
        yield _name("process", pid, pid, host)
    for lane, tid in zip(_lanes(records), numbers, strict=False):
        pid = hosts[lane[0].host]
        yield _name("thread", pid, tid, lane[0].slot)
        for record in lane:
            name = f"{record.task} {record.shard[:12] or record.job}"
            args = {
                k: v for k, v in vars(record).items() if v not in ("", None) and k not in _SHOWN_BY_THE_LANE
            }
            yield span(name, record.task, pid, tid, record.start, record.end, args)


def _lanes(records: Sequence[CoreRecord]) -> Iterator[list[CoreRecord]]:
    """One for each slot, and more where its tasks overlap: Perfetto wants the slices of a thread to nest."""
    slots: dict[tuple[str, str], list[list[CoreRecord]]] = {}
    for record in sorted(records, key=lambda record: record.start):
        lanes = slots.setdefault((record.host, record.slot), [])
        for lane in lanes:
            if lane[-1].end <= record.start:
                lane.append(record)
                break
        else:
            lanes.append([record])
    for slot in sorted(slots):
        yield from slots[slot]


def _name(kind: str, pid: int, tid: int, name: str) -> Event:
    return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}
