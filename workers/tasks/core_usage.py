"""What one task cost its host, child processes included."""

import resource
import socket
import time

from workers.host.isolation import Sandbox
from workers.messages.results import Usage


class Meter:
    def __init__(self, sandbox: Sandbox, threads: int) -> None:
        self._sandbox, self._threads = sandbox, threads
        self._start = time.time()
        self._own_cpu = time.process_time()

    def usage(self) -> Usage:
        own_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return Usage(
            host=socket.gethostname(),
            threads=self._threads,
            start=self._start,
            end=time.time(),
            cpu_seconds=time.process_time() - self._own_cpu + self._sandbox.cpu_seconds,
            peak_memory_bytes=max(own_peak, self._sandbox.peak_memory_bytes),
        )
