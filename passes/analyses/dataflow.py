"""Steps, and the numbered form of them that the analyses share.

Steps and tensors are numbered by first appearance, so no result depends on a name or on the hash seed.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Step:
    """A node or a whole cluster. `scratch` is the bytes that it needs only while it runs.

    An empty name is an omitted operand, as in ONNX.
    """

    reads: tuple[str, ...]
    writes: tuple[str, ...]
    scratch: int = 0


class Tensor(NamedTuple):
    """A value that takes room. An input has no writer."""

    name: str
    size: int
    writer: int | None
    readers: list[int]
    is_output: bool


class Dataflow:
    """Who needs whom, by step number. `reads` holds positions in `tensors`, each once."""

    def __init__(self, steps: Sequence[Step], sizes: Mapping[str, int], outputs: Collection[str]) -> None:
        writers = _writers(steps)
        kept = set(outputs)
        numbers: dict[str, int] = {}
        self.tensors: list[Tensor] = []

        def number(name: str) -> int:
            if name not in numbers:
                if sizes[name] < 0:
                    raise ValueError(f"tensor {name!r} has a negative size, {sizes[name]}")
                numbers[name] = len(self.tensors)
                self.tensors.append(Tensor(name, sizes[name], writers.get(name), [], name in kept))
            return numbers[name]

        self.scratch = [step.scratch for step in steps]
        self.reads: list[tuple[int, ...]] = []
        self.producers: list[tuple[int, ...]] = []
        self.consumers: list[list[int]] = [[] for _ in steps]
        for index, step in enumerate(steps):
            if step.scratch < 0:
                raise ValueError(f"step {index} has a negative scratch size, {step.scratch}")
            self.reads.append(tuple({number(name): None for name in step.reads if name in sizes}))
            for name in step.writes:
                if name in sizes:
                    number(name)
            self.producers.append(tuple({writers[name]: None for name in step.reads if name in writers}))
            for tensor in self.reads[index]:
                self.tensors[tensor].readers.append(index)
            for producer in self.producers[index]:
                if producer >= index:
                    name = next(name for name in step.reads if writers.get(name) == producer)
                    raise ValueError(f"step {index} reads {name!r} before step {producer} writes it")
                self.consumers[producer].append(index)
        # An input that is passed straight out takes room although no step names it.
        for name in sorted(name for name in kept if name in sizes and name not in numbers):
            number(name)
        self.edges = sum(map(len, self.producers))

    def __len__(self) -> int:
        return len(self.scratch)


def _writers(steps: Sequence[Step]) -> dict[str, int]:
    writers: dict[str, int] = {}
    for index, step in enumerate(steps):
        for name in filter(None, step.writes):
            if name in writers:
                raise ValueError(f"steps {writers[name]} and {index} both write {name!r}")
            writers[name] = index
    return writers
