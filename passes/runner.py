"""The one place that runs passes. Timing and IR dumps are hooks around it, not code in the passes."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from passes.timer import PassTimer


class PassRunner:
    def __init__(self, *, dumping: bool = False) -> None:
        self.timer = PassTimer()
        self.dumps: list[tuple[str, str]] = []
        """File name and text, in the order of the passes."""
        self._dumping = dumping

    @contextmanager
    def running(self, name: str, model: ir.Model | None = None) -> Iterator[None]:
        """Times the block as the pass `name`, then dumps the `model` that it changed in place."""
        with self.timer.timed(name):
            yield
        if model is not None:
            self.dump(f"{name}.txt", model)

    def dump(self, file_name: str, content: ir.Model | str) -> None:
        if self._dumping:
            self.dumps.append((file_name, content if isinstance(content, str) else _printed(content)))


def _printed(model: ir.Model) -> str:
    marks = [
        f"# {node.name}: {key} = {value}"
        for node in model.graph
        for key, value in node.metadata_props.items()
        if not key.startswith(("pkg.", "namespace"))  # An exporter's stack traces would drown the marks.
    ]
    return "\n".join([str(model), *marks, ""])
