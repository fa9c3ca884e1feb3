"""A worker with scripted answers. It compiles nothing, so its code can be planned with but not linked."""

import msgpack
import onnx

from tests.harness.fake_ray import FakeRay
from workers import entry
from workers.messages.requests import Recipe, Request
from workers.messages.results import Code, Compiled, Failure, Inferred, Piece, Result, Usage, Verdict, zipped

USAGE = Usage(host="here", threads=1, start=0, end=1, cpu_seconds=1, peak_memory_bytes=0)


def ops(request):
    return [node.op_type for node in onnx.load_from_string(request.shard.graph).graph.node]


def recipe_of(code):
    return Recipe.model_validate_json(code.mlir)


def fails(kind, **details):
    """The answer of a worker whose compile, or whose check, ends so."""
    failure = Failure(kind=kind, message=details.pop("message", f"scripted {kind}"), **details)
    return Verdict(failure=failure) if kind in ("mismatch", "run_failed") else failure


class FakeWorker:
    """`script(request)` gives a Failure of the compile, a Verdict of the check, a whole Result, or None to pass.

    `tunable(request)` gives the kernels of its code, with their choices.
    """

    def __init__(self, script=lambda request: None, tunable=lambda request: {}):
        self.script, self._tunable, self.requests = script, tunable, []

    def in_place(self, slots=1):
        return FakeRay(self._serve, here=slots).in_place()

    async def _serve(self, payload, _node):
        message = msgpack.unpackb(payload)
        if message["kind"] != "shard":
            return entry.serve(payload)
        request = Request.unpack(message["request"])
        self.requests.append(request)
        return (
            _result(request, self.script(request), self._tunable(request))
            .model_copy(update={"usage": USAGE})
            .pack()
        )


def _result(request, answer, tunable):
    if isinstance(answer, Result):
        return answer
    if request.rivals:
        return Result(latencies=(1.0,) * len(request.rivals))
    if isinstance(answer, Failure):
        return Result(compiled=Compiled(failure=answer))
    return Result(
        compiled=None if request.code else Compiled(code=_code(request, tunable)),
        verdict=(answer or Verdict()) if request.check else None,
    )


def _code(request, tunable):
    unknown = (None,) * len(request.shard.outputs)
    return Code(
        piece=Piece(prefix=f"s{request.key[:16]}", zipped_body=zipped(""), imports={}, key_layout=()),
        inferred=Inferred(
            output_types=unknown,
            output_shapes=unknown,
            peak_bytes=0,
            arena_bytes=0,
            live_at_peak=(),
            spending=(),
        ),
        allocated_bytes=0,
        kernels=(),
        zipped_mlir=zipped(request.recipe.model_dump_json()),
        tunable=tunable,
        seconds=1,
    )
