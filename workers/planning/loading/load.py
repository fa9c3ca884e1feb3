"""Turns a model's outline into a valid graph that the passes can work on."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from passes.graph.inlining import inline_functions
from passes.graph.maps import set_maps_aside
from passes.opsets.nibbles import open_nibbles
from passes.opsets.randomness import spell_out_randomness
from passes.opsets.upgrade import upgrade_opset
from passes.opsets.validation import validate
from passes.runner import PassRunner
from passes.shapes.foreign import consult
from workers.planning.loading.constants import ModelConstants, as_bytes
from workers.planning.loading.foreign_types import output_types
from workers.planning.loading.parsing import parse
from workers.planning.protocol.failures import InvalidModelError
from workers.planning.protocol.given import ModelOutline


class Loading:
    """In three steps, because a worker has to ask for the tensors that the second reads."""

    def __init__(self, outline: ModelOutline, runner: PassRunner) -> None:
        self.outline, self.runner = outline, runner
        with runner.running("load_graph"), _blaming_the_model(outline):
            proto = parse(outline)
            set_maps_aside(proto.graph)
            self.model = model = ir.serde.deserialize_model(proto)
            self.constants = ModelConstants(model, outline)
        if model.functions:
            with runner.running("inline_functions", model), _blaming_the_model(outline):
                inline_functions(model)
        with runner.running("load_graph"), _blaming_the_model(outline):
            validate(model)
            consult(model, output_types)

    def reveal(self) -> None:
        with self.runner.running("load_graph", self.model), _blaming_the_model(self.outline):
            self.constants.reveal(self.model)

    def upgrade(self) -> None:
        with self.runner.running("upgrade_opset", self.model), _blaming_the_model(self.outline):
            spell_out_randomness(self.model)
            upgrade_opset(self.model)
            open_nibbles(self.model, as_bytes)


def load_graph(
    outline: ModelOutline, runner: PassRunner, *, upgrade: bool = True
) -> tuple[ir.Model, ModelConstants]:
    """Also returns its constants, whose account of what the passes read goes on filling."""
    loading = Loading(outline, runner)
    loading.reveal()
    if upgrade:
        loading.upgrade()
    return loading.model, loading.constants


@contextmanager
def _blaming_the_model(outline: ModelOutline) -> Iterator[None]:
    try:
        yield
    except (ir.serde.SerdeError, ValueError) as error:
        cause: BaseException = error
        while cause.__cause__:  # `onnx_ir` wraps it at each level, and quotes the whole message that it read.
            cause = cause.__cause__
        raise InvalidModelError(f"{outline.name}: not a valid model: {cause}") from None
