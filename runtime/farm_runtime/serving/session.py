"""A bundle that is ready to run, in the shape of `onnxruntime.InferenceSession`."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.program import Port
from farm_runtime.errors import FarmError, InputError, did_you_mean
from farm_runtime.serving.choice import by_preference, for_target, no_fit, why_not_here
from farm_runtime.serving.executor import Executor
from farm_runtime.serving.feeds import typed_feeds, why_unfit

_REMEMBERED = 1024


@dataclass(frozen=True)
class Argument:
    name: str
    type: str
    shape: list[int | str | None] | None
    """A dim on which the variants differ is None."""


class Session:
    """Each variant is loaded by the first call that needs it. Calls from several threads take turns."""

    def __init__(self, bundle: Path, target: str | None = None) -> None:
        files = BundleFiles(bundle)
        self._variants = by_preference(for_target(files.index.variants, target))
        # A GPU is opened only if a call gets as far as its variant.
        self._executors = [Executor(files, variant) for variant in self._variants]
        self._outputs = {port.name: place for place, port in enumerate(self._variants[0].program.outputs)}
        self._chosen: dict[Hashable, Executor] = {}
        self._obstacles: dict[int, str | None] = {}
        if not any(map(self._can_run, range(len(self._variants)))):
            lines = [f"  {variant}: {self._obstacles[n]}" for n, variant in enumerate(self._variants)]
            raise FarmError("\n".join([f"no variant of {bundle} can run on this machine:", *lines]))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: None = None
    ) -> list[Any]:
        """The named outputs, or all of them in the model's order. Raises InputError for inputs that do not fit."""
        for name in output_names or ():
            if name not in self._outputs:
                raise InputError(f'the model has no output "{name}"{did_you_mean(name, self._outputs)}')
        executor = self._chosen.get(_signature(input_feed))
        if executor is None:
            input_feed = typed_feeds(self._variants[0].program, input_feed)
            executor = self._choose(input_feed)
        results = executor.run(input_feed)
        return [results[self._outputs[name]] for name in output_names] if output_names else results

    def get_inputs(self) -> list[Argument]:
        """Those that must be given."""
        return _arguments([[p for p in each.program.inputs if p.default is None] for each in self._variants])

    def get_overridable_initializers(self) -> list[Argument]:
        return _arguments(
            [[p for p in each.program.inputs if p.default is not None] for each in self._variants]
        )

    def get_outputs(self) -> list[Argument]:
        return _arguments([each.program.outputs for each in self._variants])

    def _choose(self, feeds: Mapping[str, Any]) -> Executor:
        for number, executor in enumerate(self._executors):
            if why_unfit(executor.variant.program, feeds) is None and self._can_run(number):
                if len(self._chosen) >= _REMEMBERED:
                    self._chosen.clear()
                if (signature := _signature(feeds)) is not None:
                    self._chosen[signature] = executor
                return executor
        raise no_fit(self._variants, feeds)

    def _can_run(self, number: int) -> bool:
        if number not in self._obstacles:
            self._obstacles[number] = why_not_here(self._variants[number])
        return self._obstacles[number] is None


def _signature(feeds: Mapping[str, Any]) -> Hashable:
    """All that the choice of a variant depends on. None unless the feeds are plain arrays."""
    if not isinstance(feeds, dict) or any(type(given) is not np.ndarray for given in feeds.values()):
        return None
    return tuple([(name, array.dtype, array.shape) for name, array in feeds.items()])


def _arguments(by_variant: Sequence[Sequence[Port]]) -> list[Argument]:
    arguments = []
    for ports in zip(*by_variant, strict=True):
        shapes = [port.shape for port in ports if port.shape is not None]
        same_rank = len(shapes) == len(ports) and len(set(map(len, shapes))) == 1
        dims = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=False)]
        arguments.append(Argument(ports[0].name, ports[0].type, dims if same_rank else None))
    return arguments
