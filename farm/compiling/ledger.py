"""Adds up what the workers and the driver did in one build."""

import os
import zlib
from collections.abc import Mapping
from pathlib import Path

from farm.compiling.spool import Spool
from farm.reporting.report import CoreRecord, CoreUsage, HostUsage
from passes.timer import PassTimer


class Ledger:
    def __init__(self) -> None:
        self.passes = PassTimer()
        self.compiler_passes = PassTimer()
        self.compiled: set[str] = set()
        """Each shard, for one target, that the compiler was run on."""
        self.used: set[str] = set()
        """Each shard, for one target, whose code is in a bundle."""
        self.links = self.ended_jobs = 0
        self.relayed_bytes = 0
        """Of the models, samples and bundles that went between the driver and workers."""
        self._records = Spool(CoreRecord)

    @property
    def cache_hits(self) -> int:
        return len(self.used - self.compiled)

    def add(self, record: CoreRecord, compiler_times: Mapping[str, float], append_to: str | None) -> None:
        self._records.add(record)
        self.passes.merge(record.pass_times)
        self.compiler_passes.merge(compiler_times)
        if append_to:
            with Path(os.path.expanduser(append_to)).open("a") as file:  # noqa: PTH111
                file.write(record.model_dump_json() + "\n")

    def core_usage(self, slots_by_host: Mapping[str, int]) -> CoreUsage:
        """Once, when the build is over."""
        records = tuple(self._records.drain())
        span = max(r.end for r in records) - min(r.start for r in records) if records else 0.0

        def share(cpu_seconds: float, slots: int) -> float:
            return cpu_seconds / (slots * span) if slots and span else 0.0

        hosts = []
        for host, slots in sorted(slots_by_host.items()):
            own = [record for record in records if record.host == host]
            cpu = sum(record.cpu_seconds for record in own)
            busy = sum(record.end - record.start for record in own)
            usage = {"busy_seconds": busy, "cpu_seconds": cpu, "utilisation": share(cpu, slots)}
            hosts.append(HostUsage(host=host, slots=slots, tasks=len(own), **usage))
        cpu, slots = sum(record.cpu_seconds for record in records), sum(slots_by_host.values())
        return CoreUsage(
            slots=slots,
            cpu_seconds=cpu,
            utilisation=share(cpu, slots),
            hosts=tuple(hosts),
            records=records,
        )


def shard_id(code_key: Mapping[str, str]) -> str:
    """Of a shard for one target, by any recipe."""
    return f"{code_key['graph'][:24]}{zlib.crc32(code_key['target'].encode()):x}"
