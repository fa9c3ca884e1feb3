"""Real parts that can be stopped in mid-build: a compiler with a gate, and a running `farm build`."""

import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
import yaml

from benchmarks import standing_ray
from farm.reporting.report import Report
from tests.harness.building import FARM, Built, parse
from workers.iree_backend.mlir.tools import stock_compiler

PATIENCE_SECONDS = 240
FEEDS = {"x": np.linspace(-2, 2, 8, dtype=np.float32)}


def chain(folder, name, *ops):
    """A model that applies the ops in turn. With `max_cluster_size=1`, each distinct op is a shard."""
    values = ["x", *(f"v{i}" for i in range(len(ops) - 1)), "y"]
    nodes = " ".join(f"{values[i + 1]} = {op}({values[i]})" for i, op in enumerate(ops))
    onnx.save(parse(f"g (float[8] x) => (float[8] y) {{ {nodes} }}"), folder / f"{name}.onnx")
    return folder / f"{name}.onnx"


def manifest(folder, *models, **options):
    jobs = [{"name": model.stem, "model": str(model)} for model in models]
    defaults = {"options": {"min_cluster_size": 1, "max_cluster_size": 1, **options}}
    (folder / "jobs.yaml").write_text(yaml.safe_dump({"defaults": defaults, "jobs": jobs}))
    return folder / "jobs.yaml"


def report_in(output):
    return Report.model_validate_json((output / "report.json").read_text())


def assert_right(output, *models):
    """Compiled, too: a fault must not end as a quiet fallback."""
    report = report_in(output)
    for model in models:
        own = report.model_copy(update={"jobs": tuple(j for j in report.jobs if j.name == model.stem)})
        built = Built(model, output / model.stem, own)
        assert built.variant.fallback_nodes == 0
        built.assert_agrees(FEEDS)


def wait_until(condition, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until_gone(processes):
    deadline = time.monotonic() + 30
    while left := [process for process in processes if is_running(process)]:
        assert time.monotonic() < deadline, left
        time.sleep(0.05)


def unshare(*flags):
    """The start of a command that runs in new namespaces. Skips the test where there can be none."""
    command = ["unshare", *(["--map-root-user"] if os.geteuid() else []), *flags]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("namespaces are not allowed here")
    return command


class Gate:
    """IREE's compiler, behind a gate that holds each shard with `word` in its MLIR until it is opened."""

    def __init__(self, folder, word="torch", then=None):
        self.path, self._log, self._open = folder / "gated-compile", folder / "held", folder / "open"
        self._log.touch()
        log, opened = shlex.quote(str(self._log)), shlex.quote(str(self._open))
        self.path.write_text(
            "#!/bin/sh\n"
            f'if [ -f "$1" ] && grep -qi {word} "$1"; then\n'
            f"  (until [ -e {opened} ] || [ ! -e {log} ]; do sleep 0.1; done) &\n"
            f"  echo $$ $! $PPID $PWD >> {log}\n"
            "  wait\n"
            "fi\n"
            f'exec {shlex.quote(str(then or stock_compiler()))} "$@"\n'
        )
        self.path.chmod(0o755)

    @property
    def arrivals(self):
        return [line.split(maxsplit=3) for line in self._log.read_text().splitlines()]

    def holds(self, count=1):
        """Waits for that many arrivals. Gives the last one's compiler, its child, its worker and its folder."""
        wait_until(lambda: len(self.arrivals) >= count)
        *pids, folder = self.arrivals[count - 1]
        return *(psutil.Process(int(pid)) for pid in pids), Path(folder)

    def open(self):
        self._open.touch()


class RunningBuild:
    def __init__(self, source, output, cache, *flags, **options):
        self._stderr = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [FARM, "build", source, "-o", output, "--cache", cache, *flags]
        self.process = psutil.Popen(
            list(map(str, command)),
            stdout=self._stderr,
            stderr=self._stderr,
            process_group=0,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **options,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.kill()
        self._stderr.close()

    @property
    def said(self):
        return os.pread(self._stderr.fileno(), 1 << 20, 0).decode()

    def ends_with(self, status):
        with contextlib.suppress(psutil.TimeoutExpired):
            self.process.wait(PATIENCE_SECONDS)
        assert self.process.returncode == status, self.said
        assert "Traceback" not in self.said, self.said


def kill_family(parent):
    wait_until_gone(standing_ray.kill_family(parent))
