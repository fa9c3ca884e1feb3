"""Builds graphs with the public API, and compares their bundles with onnxruntime."""

import json
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import onnx

import farm
from tests.differential.draft import FEEDS
from tests.differential.graphs import generate, packed


@dataclass(frozen=True)
class Finding:
    kind: str
    """wrong, refused, or last resort."""
    seeds: tuple
    detail: str


@dataclass
class Trial:
    folder: Path
    options: dict = field(default_factory=dict)
    address: str | None = None
    binds: bool = False
    """Give the job a variant for the sizes of each feed."""
    counts: Counter = field(default_factory=Counter)

    def findings(self, graphs):
        """Takes the pack apart only if it fails. A fault that no part shows alone is the pack's."""
        found = self._try(graphs, self.counts)
        return [each for finding in found for each in self._narrowed(finding, graphs)]

    def _narrowed(self, finding, graphs):
        if finding.kind == "wrong":
            return self._try([generate(*finding.seeds, every_value=True)], Counter()) or [finding]
        halves = [graphs[: len(graphs) // 2], graphs[len(graphs) // 2 :]] if len(graphs) > 1 else []
        parts = [(each, half) for half in halves for each in self._try(half, Counter())]
        return [each for part in parts for each in self._narrowed(*part)] or [finding]

    def _try(self, graphs, counts):
        seeds, path, events = tuple(graph.seed for graph in graphs), self.folder / "pack.onnx", []
        onnx.save(model := packed(graphs), path)
        feeds = [{k: v for graph in graphs for k, v in graph.feeds[feed].items()} for feed in range(FEEDS)]
        if self.binds:
            path = _with_variants(path, model, feeds)
        places = {"output": self.folder / "out", "cache": self.folder / "cache", "address": self.address}
        try:
            (job,) = farm.build(path, options=self.options, listener=events.append, **places).jobs
            if job.error:
                return [Finding("refused", seeds, job.error)]
            session = farm.load(self.folder / "out" / job.name)
            names = [name for graph in graphs for name in graph.expected]
            answers = [dict(zip(names, session.run(names, each), strict=True)) for each in feeds]
        except farm.FarmError as error:
            return [Finding("refused", seeds, str(error))]
        for warning in (event.message for event in events if getattr(event, "is_warning", False)):
            if "all of variant" in warning:
                return [Finding("last resort", seeds, warning)]
        self._count(job.variants[0], counts)
        counts.update("variants that share code" for each in job.variants if each.shared_dims)
        counts.update("variants that need static code" for each in job.variants if each.static_because)
        return [finding for graph in graphs if (finding := _wrong(graph, answers))]

    def _count(self, variant, counts):
        counts.update({"nodes": variant.nodes, "compiled nodes": variant.nodes - variant.fallback_nodes})
        counts.update(f"shards {shard.check}" for shard in variant.shards)
        for each in variant.fallbacks:
            if each.reproducer:  # No finding, but each costs a user's build a bisection.
                print(f'IREE failed on {each.op} "{each.node}": {each.reason[:300]!r}', file=sys.stderr)


def _with_variants(path, model, feeds):
    def dims(given):
        return {
            dim.dim_param: size
            for value in model.graph.input
            if value.name in given
            for dim, size in zip(value.type.tensor_type.shape.dim, given[value.name].shape, strict=False)
            if dim.dim_param
        }

    variants = list({str(each): each for each in map(dims, feeds)}.values())
    manifest = path.with_suffix(".json")
    manifest.write_text(json.dumps({"jobs": [{"model": path.name, "variants": variants}]}))
    return manifest


def _wrong(graph, answers):
    """Names the first node whose result is wrong."""
    wrong = [graph.wrong_outputs(feed, each) for feed, each in enumerate(answers)]
    for node in graph.model.graph.node:
        for feed, name in ((feed, name) for feed in range(FEEDS) for name in node.output):
            if name in wrong[feed]:
                return Finding(
                    "wrong", (graph.seed,), f'{node.op_type} "{name}", feed {feed}: {wrong[feed][name]}'
                )
    return None
