"""Builds the bundles that the tests of the runtime open."""

import itertools
import json

import onnx

import farm
from tests.harness.building import Built, parse
from tests.harness.local_workers import local_workers


class Shop:
    """Builds jobs from manifests, with one cache for all these tests."""

    def __init__(self, folder):
        self.folder = folder
        self._numbers = itertools.count()

    def save(self, text, weights=None, **saving):
        model = parse(text)
        for name, array in (weights or {}).items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        path = self._new_folder() / "model.onnx"
        onnx.save(model, path, **saving)
        return path

    def build(self, model, *, verify=False, cache="cache", options=None, **job):
        """`model` is a graph's text, or where to find a model; `job` has a manifest's keys."""
        model = self.save(model) if "=>" in str(model) else model
        folder = self._new_folder()
        job = {
            "name": "job",
            "model": str(model),
            "options": {"min_cluster_size": 1, **(options or {})},
            **job,
        }
        (folder / "farm.json").write_text(json.dumps({"jobs": [job]}))
        with local_workers():
            report = farm.build(folder / "farm.json", output=folder, cache=self.folder / cache, verify=verify)
        assert verify or report.ok, report.jobs[0].error
        return Built(model, folder / "job", report)

    def _new_folder(self):
        folder = self.folder / str(next(self._numbers))
        folder.mkdir()
        return folder
