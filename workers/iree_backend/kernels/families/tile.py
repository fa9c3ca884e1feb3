"""The inner loop of every product: a tile of sums in registers, fed by a word from each row and a line of weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnx_ir import DataType

from workers.iree_backend.kernels.cpus import Cpu, Dot
from workers.iree_backend.kernels.writing.code import KernelCode
from workers.iree_backend.mlir.elements import FLOAT, INT32
from workers.iree_backend.mlir.fast_functions import fma
from workers.iree_backend.mlir.llvm import Pointer, hidden, intrinsic
from workers.iree_backend.mlir.sizes import Index
from workers.iree_backend.mlir.value import Value
from workers.iree_backend.mlir.vectors import reinterpret, shuffle


@dataclass(frozen=True)
class Tile:
    dot: Dot
    lanes: int
    rows: int
    vectors: int

    @classmethod
    def best(cls, cpu: Cpu, dot: Dot, columns: int) -> "Tile":
        """By the columns alone, so that packed weights suit any number of rows."""

        def cost(tile: tuple[int, int]) -> float:
            rows, vectors = tile
            # A tile with few sums for its loads waits for them.
            return (
                -(-columns // (vectors * cpu.lanes))
                * max(vectors, 1.4 * (rows + vectors) / rows)
                * (1 + 0.1 * (rows < 6))
            )

        return cls(dot, cpu.lanes, *min(cpu.tiles, key=cost))

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def line(self) -> int:
        """How many weights one step reads."""
        return self.width * self.dot.group

    def zeros(self, code: KernelCode, rows: int) -> list[Value]:
        kind = (DataType.INT16, 2 * self.lanes) if self.dot.widening else (self.dot.total, self.lanes)
        return [code.constant(0, *kind)] * (rows * self.vectors)

    def widened(self, total: Value) -> Value:
        """With one sum in each word."""
        name = self.dot.widening
        return intrinsic(name, [total, total.like(1)], INT32, self.lanes) if name else total

    def add(
        self, sums: list[Value], rows: Sequence[Pointer], stride: Index, weights: Pointer, steps: int
    ) -> None:
        """Adds `steps` products to each sum. A row's words are `stride` elements apart."""
        for step in range(steps):
            vectors = [self._weights(weights, step * self.vectors + number) for number in range(self.vectors)]
            for number, row in enumerate(rows):
                word = self.word(row + step * stride)
                for at, vector in enumerate(vectors, number * self.vectors):
                    sums[at] = self.added(sums[at], word, vector)

    def multiply(
        self,
        code: KernelCode,
        sums: list[Value],
        rows: Sequence[Pointer],
        stride: Index,
        weights: Pointer,
        steps: Index,
        unroll: int = 1,
    ) -> None:
        """The same in a loop. `unroll` divides `steps`."""
        for step in code.range(0, steps, unroll, sums):
            self.add(sums, [row + step * stride for row in rows], stride, weights + step * self.line, unroll)

    def places(self, start: Pointer, rows: int, pitch: Index) -> list[Pointer]:
        """Of the sums, in a matrix whose rows are `pitch` apart."""
        return [start + row * pitch + n * self.lanes for row in range(rows) for n in range(self.vectors)]

    def _weights(self, line: Pointer, number: int) -> Value:
        count = self.lanes * self.dot.group
        vector = (line + number * count).load(count)
        return vector.to(FLOAT) if vector.element == DataType.FLOAT16 else vector

    def word(self, place: Pointer) -> Value:
        if self.dot.group == 1:
            return place.load().spread(self.lanes)
        return reinterpret(place.word().spread(self.lanes), place.element)

    def added(self, total: Value, word: Value, weights: Value) -> Value:
        dot = self.dot
        if dot.group == 1:
            return fma(word, weights, total)
        if not dot.intrinsic:
            products = word.to(total.element) * weights.to(total.element)
            parts = (range(first, products.lanes, dot.group) for first in range(dot.group))
            return sum((shuffle(products, products, lanes) for lanes in parts), total)
        operands = [total, word, weights] if dot.accumulates else [word, weights]
        result = intrinsic(dot.intrinsic, operands, total.element, total.lanes)
        if dot.widening:
            return hidden(total + result, "x")
        return result if dot.accumulates else total + result
