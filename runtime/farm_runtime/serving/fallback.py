"""Runs a bundle's steps on onnxruntime."""

import secrets
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.narrowing import NarrowMatrix
from farm_runtime.bundle.protos import STRING, Message
from farm_runtime.bundle.step import ProgramStep
from farm_runtime.engines.device import raw_bytes
from farm_runtime.engines.weights import Weights
from farm_runtime.errors import FarmError, InputError, needing_extra
from farm_runtime.forks import ProcessLocal, holding_off_forks
from farm_runtime.serving.randomness import SEEDS, may_be_random, seed_random_ops

if TYPE_CHECKING:
    import onnx

    from farm_runtime.engines.reference import Reference

_WORTH_THREADS = 1 << 16
"""Bytes of weights. A pool of threads for each of hundreds of small steps would cost more than it gains."""
_MOST_INLINE_BYTES = 1 << 16
"""Of one weight. onnxruntime reads larger ones where the archive is mapped."""
_OPS_NAMED = 5


class FallbackRunner:
    """With a `seed`, every random op starts from it in every run."""

    def __init__(
        self,
        files: BundleFiles,
        weights: Callable[[], Weights],
        threads: Callable[[], int],
        seed: int | None = None,
    ) -> None:
        self._files, self._weights, self._threads, self._seed = files, weights, threads, seed
        # A child would inherit pools that have no threads, and would repeat its siblings' random numbers.
        self._loaded: ProcessLocal[dict[Hashable, Reference]] = ProcessLocal(dict)
        self.seconds = 0.0
        """Over all runs, loading aside."""

    def run(self, step: ProgramStep, inputs: Sequence[Any]) -> list[Any]:
        reference = self.load(step)
        from farm_runtime.engines.reference import OnnxRuntimeError, OnnxRuntimeMemoryError

        start = time.perf_counter()
        try:
            return reference.run({f"x{place}": array for place, array in enumerate(inputs)})
        except OnnxRuntimeMemoryError as error:
            raise FarmError(
                f"a step on onnxruntime ran out of memory; free some, or give smaller inputs: {error}"
            ) from None
        except OnnxRuntimeError as error:
            raise InputError(f"onnxruntime refused these inputs: {error}") from None
        finally:
            self.seconds += time.perf_counter() - start

    def load(self, step: ProgramStep) -> "Reference":
        """Variants share what is loaded for a step, unless it has its own stream of random numbers."""
        loaded, shared = self._loaded.get(), (step.shard, step.parameters)
        if reference := loaded.get(shared) or loaded.get(step):
            return reference
        with self._loaded.lock():
            if reference := loaded.get(shared) or loaded.get(step):
                return reference
            reference, is_random = self._open(step)
            if not is_random or self._seed is None:
                loaded[step if is_random else shared] = reference
            return reference

    def _open(self, step: ProgramStep) -> tuple["Reference", bool]:
        """With the weights as initializers, so that onnxruntime packs them once."""
        graph, is_random = self._files.shard(step.shard), False
        lent: dict[str, Any] = {}
        with holding_off_forks(), needing_extra(_purpose(step, graph)):
            from farm_runtime.engines.reference import OnnxRuntimeError, Reference

            if step.parameters or may_be_random(graph):
                import onnx

                model = onnx.load_from_string(graph)
                del model.graph.input[len(step.inputs) :]
                for place, number in enumerate(step.parameters):
                    model.graph.initializer.append(self._tensor(number, f"p{place}", lent))
                # onnxruntime seeds an op by its place in the graph, so two steps would draw the same numbers.
                is_random = seed_random_ops(model, self._next_seed)
                graph = model.SerializeToString()
        weight_bytes = sum(self._files.index.parameters[number].length for number in step.parameters)
        threads = self._threads() if weight_bytes > _WORTH_THREADS else 1
        opening = partial(Reference, graph, threads=threads, lent=lent)
        try:
            return self._weights().forgetting_pages(opening) if lent else opening(), is_random
        except OnnxRuntimeError as error:
            raise FarmError(f"onnxruntime cannot load shard {step.shard[:12]}: {error}") from None

    def _tensor(self, number: int, name: str, lent: dict[str, Any]) -> "onnx.TensorProto":
        import onnx

        from farm_runtime.engines.reference import lend

        parameter = self._files.index.parameters[number]
        tensor = onnx.TensorProto(data_type=parameter.dtype, dims=parameter.shape)
        if parameter.dtype == STRING:
            tensor = onnx.TensorProto.FromString(self._files.parameter_bytes(number))
        elif parameter.narrowed_axis:
            wide = NarrowMatrix(parameter.shape, parameter.narrowed_axis).restored(
                self._files.parameter_bytes(number)
            )
            lent[name] = lend(
                tensor, raw_bytes(wide.astype(onnx.helper.tensor_dtype_to_np_dtype(parameter.dtype)))
            )
        elif parameter.length <= _MOST_INLINE_BYTES:
            tensor.raw_data = self._files.parameter_bytes(number)
        else:
            lent[name] = lend(tensor, self._weights().archive()[parameter.offset :][: parameter.length])
        tensor.name = name
        return tensor

    def _next_seed(self) -> int:
        return secrets.randbelow(SEEDS) if self._seed is None else self._seed


def _purpose(step: ProgramStep, graph: bytes) -> str:
    ops = list(dict.fromkeys(node.text(4) for node in Message(graph).message(7).messages(1)))
    named = ", ".join(ops[:_OPS_NAMED]) + (", ..." if len(ops) > _OPS_NAMED else "")
    if step.piece:
        return (
            f"these sizes (an empty tensor, or a dim that broadcasts) take {named} off compiled code, which"
        )
    return f"running the fallback step of {named}"
