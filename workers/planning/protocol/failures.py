"""The ways in which planning can fail on a model that onnxruntime may still run."""

from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir

from farm_runtime.errors import FarmError, UsageError
from passes.runner import PassRunner


class PlanningError(FarmError):
    """The passes cannot handle the model. The message stands as the error if onnxruntime refuses it too."""


class InvalidModelError(PlanningError, UsageError):
    """As far as the passes can tell, the model is at fault."""


class PlanningRunner(PassRunner):
    """Names the pass in whatever it raises unexpectedly."""

    @contextmanager
    def running(self, name: str, model: ir.Model | None = None) -> Iterator[None]:
        try:
            with super().running(name, model):
                yield
        except (FarmError, OSError):
            raise
        except Exception as error:
            raise PlanningError(f"the pass {name} failed ({type(error).__name__}: {error})") from error
