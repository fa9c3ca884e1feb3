"""Work that jobs share is recorded under the first to ask for it. If that one failed, another gets the credit."""

from collections.abc import Hashable, Iterator, Sequence

from farm.reporting.report import CoreRecord, CoreUsage, JobReport


def credited(usage: CoreUsage, jobs: Sequence[JobReport]) -> CoreUsage:
    failed = {job.name: job for job in jobs if job.status != "ok"}
    if not failed:
        return usage
    done = {(record.job, _subject(record)) for record in usage.records}
    users: dict[Hashable, dict[str, Hashable]] = {}
    for job in jobs:
        for subject, code in _uses(job):
            users.setdefault(subject, {}).setdefault(job.name, code)

    def credit(record: CoreRecord) -> CoreRecord:
        subject = _subject(record)
        codes = users.get(subject, {}) if record.job in failed else {}
        for name, code in codes.items():
            # A job that failed early lists no code. Its shard's digest still tells what it asked for.
            is_same = code == codes.get(record.job, code if record.shard else None)
            if is_same and name not in failed and (record.shard or (name, subject) not in done):
                return record.model_copy(update={"job": name})
        return record

    return usage.model_copy(update={"records": tuple(map(credit, usage.records))})


def _subject(record: CoreRecord) -> Hashable:
    return record.shard or record.task, record.target


def _uses(job: JobReport) -> Iterator[tuple[Hashable, Hashable]]:
    """What it had done, each with the ingredients of the keys of its code."""
    for variant in job.variants:
        keys = {shard.digest: frozenset(shard.key.items()) for shard in variant.shards}
        yield from (((digest, variant.target), key) for digest, key in keys.items())
        whole = tuple(keys.get(cluster.shard or "") for cluster in variant.graph)
        yield from (((task, variant.target), whole) for task in ("plan", "link"))
