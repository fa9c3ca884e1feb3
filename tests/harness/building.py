"""Builds small models for real, and compares their bundles with onnxruntime."""

import platform
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import farm
from farm.events import Notice
from farm_runtime.engines.reference import Reference
from tests.harness.local_workers import local_workers

FARM = str(Path(sys.executable).with_name("farm"))
OTHER_CPU = "x86-64" if platform.machine() == "aarch64" else "aarch64"
"""A target that this machine cannot run."""
MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"


def parse(text, opset=18, **domains):
    """A graph in ONNX's text syntax. Domains are given as com_microsoft=1."""
    imports = ", ".join([f'"" : {opset}', *(f'"{d.replace("_", ".")}" : {v}' for d, v in domains.items())])
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")


def command(*arguments, **options):
    return subprocess.run(
        [FARM, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )


@dataclass
class Built:
    model: Path
    bundle: Path
    report: object
    events: Sequence[object] = ()

    @property
    def warnings(self):
        return [event.message for event in self.events if isinstance(event, Notice) and event.is_warning]

    @property
    def variant(self):
        (job,) = self.report.jobs
        assert job.status == "ok", job.error
        return job.variants[0]

    @property
    def fallback_ops(self):
        return sorted(fallback.op for fallback in self.variant.fallbacks)

    def run(self, **feeds):
        return farm.load(self.bundle).run(None, feeds)

    def assert_agrees(self, *feed_sets, tolerance=1e-4):
        assert self.report.ok, self.report.jobs[0].error
        session, reference = farm.load(self.bundle), Reference(str(self.model))
        for feeds in feed_sets:
            # The second call of one size may take the shortcut.
            answers = [*session.run(None, feeds), *session.run(None, feeds)]
            for actual, expected in zip(answers, [*reference.run(feeds)] * 2, strict=True):
                if np.asarray(expected).dtype.kind == "f":
                    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)
                else:
                    np.testing.assert_array_equal(actual, expected, strict=True)


@dataclass
class Lab:
    """`build` uses local workers. Only `address` and `command` need `ray`: an address, or a function for one."""

    folder: Path
    ray: str | Callable[[], str] | None = None
    prelude: str = ""
    """Python that the local workers run first."""

    @property
    def address(self):
        return self.ray() if callable(self.ray) else self.ray

    @property
    def cache(self):
        return self.folder / "cache"

    @property
    def output(self):
        return self.folder / "out"

    def save(self, model, name="model"):
        path = self.folder / f"{name}.onnx"
        onnx.save(parse(model) if isinstance(model, str) else model, path)
        return path

    def build(self, model, *, dims=None, pins=None, targets=(), verify=False, **options):
        """`model` is a path, a proto or a graph's text. `min_cluster_size` is 1 unless given."""
        path = model if isinstance(model, Path) else self.save(model)
        events = []
        with local_workers(2, prelude=self.prelude):
            report = farm.build(
                path,
                dims=dims,
                pins=pins,
                targets=targets,
                options={"min_cluster_size": 1, **options},
                output=self.output,
                cache=self.cache,
                verify=verify,
                verbose=True,
                listener=events.append,
            )
        return Built(path, self.output / report.jobs[0].name, report, events)

    def command(self, *arguments, **options):
        """`farm build` with this lab's folders and Ray."""
        places = ("-o", self.output, "--cache", self.cache, "--address", self.address)
        return command("build", *arguments, *places, **options)
