"""One step of a program: a shard, with the values and parameters that this use of it takes and gives."""

from farm_runtime.bundle.calls import Call
from farm_runtime.records import Record


class ProgramStep(Record):
    shard: str
    piece: str | None
    """The prefix of its compiled code, or None if it runs on onnxruntime."""
    inputs: tuple[int, ...]
    parameters: tuple[int, ...]
    outputs: tuple[int, ...]
    handles_empty: bool = True

    @property
    def is_compiled(self) -> bool:
        return self.piece is not None

    def as_call(self) -> Call:
        assert self.piece is not None
        return Call(self.piece, self.parameters, self.inputs, self.outputs)
