"""The ONNX model that a name stands for, in a command that is no build."""

from farm.cache import Cache
from farm.checkpoints.exporting import Exporting, ExportRequest
from farm.checkpoints.graph import ExportedGraph
from farm.model.source import Source
from workers.host.isolation import Sandbox
from workers.host.memory import default_cap
from workers.messages.requests import Limits


def find_onnx(name: str, known: ExportedGraph | None = None) -> Source:
    """A checkpoint gets the `known` graph if that serves it, or the usual cache's, or else a new one."""
    if not (source := Source.find(name)).is_checkpoint:
        return source
    exporting = Exporting(
        source, ExportRequest(decoder_weights=known.decoder_weights if known else "float32")
    )
    if known and known.model and known.checkpoint == exporting.checkpoint.identity:
        return exporting.source(known)
    cache, key = Cache(None, warn=lambda _: None), exporting.key()
    if cached := cache.get(key):
        return exporting.source(ExportedGraph.unpack(cached))
    graphs = exporting.run(Sandbox(Limits(memory_bytes=default_cap(1)))).graphs
    for graph in (each for each in graphs if each.model):
        cache.put(exporting.key(graph.checkpoint), graph.pack())
    return exporting.source(graphs[0])
