"""A bundle that is ready to run, in the shape of `onnxruntime.InferenceSession`."""

import operator
import os
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.format import Variant
from farm_runtime.bundle.model_facts import ModelFacts
from farm_runtime.engines.device import DeviceTensor
from farm_runtime.errors import FarmError, InputError, UsageError, did_you_mean
from farm_runtime.forks import holding_off_forks
from farm_runtime.serving.binding import IOBinding, OrtValue, unwrapped
from farm_runtime.serving.choice import by_preference, for_target, no_fit, why_not_here
from farm_runtime.serving.executor import Executor, RunOptions
from farm_runtime.serving.feeds import sole_element, typed_feeds, why_unfit
from farm_runtime.serving.guards import Admitted
from farm_runtime.serving.ports import Argument, arguments
from farm_runtime.serving.resources import Resources

_REMEMBERED = 1024
_LISTED = 12
_SECONDS_BETWEEN_LOOKS = 0.00025
"""At the weights' file. A look on every call would add a fifth to the shortest ones."""
_PLAIN = frozenset({np.ndarray, DeviceTensor})
_DTYPE, _SHAPE = operator.attrgetter("dtype"), operator.attrgetter("shape")

_Signature = tuple[Hashable, ...] | None
"""It starts with the feeds' names and types."""


class Session:
    """Each variant is loaded by the first call that needs it. Calls from several threads run at the same time."""

    def __init__(
        self, bundle: str | os.PathLike[str], target: str | None = None, threads: int | None = None
    ) -> None:
        files = BundleFiles(Path(bundle).expanduser())
        self._open(files, by_preference(for_target(files.index.variants, target)), threads)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them in the model's order. Raises InputError for inputs that do not fit."""
        return self._run(output_names, input_feed, run_options, stay=False)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`, but the results stay on their device, and a later call takes them without a copy."""
        return list(map(OrtValue, self._run(output_names, input_dict_ort_values, run_options, stay=True)))

    def io_binding(self) -> IOBinding:
        return IOBinding([port.name for port in self._variants[0].program.inputs], list(self._outputs))

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not isinstance(iobinding, IOBinding):
            raise UsageError(f"expected a binding from the session's io_binding(), got {type(iobinding)}")
        feeds, targets = iobinding.bound()
        feeds, executor, admitted = self._prepared(feeds, run_options)
        caches = None if admitted.unready else iobinding.caches(executor, feeds)
        names = [name for name in targets if not (caches and name in caches.outputs)]
        feeds, places = {**feeds, **caches.inputs} if caches else feeds, self._places(names)
        results = executor.run(feeds, admitted, places, run_options, stay=True, in_place=bool(caches))
        self._watch_weights()
        iobinding.deliver(dict(zip(names, results, strict=True)))

    def preload(self) -> None:
        """Loads now every variant that a call could choose, so that no request waits for one."""
        self._watch_weights()
        seen = set()
        for number, variant in enumerate(self._variants):
            shapes = tuple((port.shape, port.pinned) for port in variant.program.inputs)
            if shapes not in seen and self._can_run(number):
                seen.add(shapes)
                self._executor(number).load()

    def get_inputs(self) -> list[Argument]:
        """Those that must be given."""
        return arguments(self._variants, self._facts, lambda it: [p for p in it.inputs if p.default is None])

    def get_overridable_initializers(self) -> list[Argument]:
        return arguments(
            self._variants,
            self._facts,
            lambda it: [p for p in it.inputs if p.default is not None and not p.is_seed],
        )

    def get_outputs(self) -> list[Argument]:
        return arguments(self._variants, self._facts, lambda it: it.outputs, are_inferred=True)

    def get_modelmeta(self) -> ModelFacts:
        if self._facts is None:
            raise UsageError(
                "get_modelmeta needs the model's metadata, which this bundle is too old to hold; build it again"
            )
        return self._facts

    def _open(self, files: BundleFiles, variants: list[Variant], threads: int | None) -> None:
        self._variants, self._facts = variants, files.index.model
        self._resources = Resources(files, _checked(threads))
        self._outputs = {port.name: place for place, port in enumerate(variants[0].program.outputs)}
        self._executors: dict[int, Executor] = {}
        self._known: dict[Hashable, tuple[Executor, Admitted]] = {}
        self._well_typed: set[Hashable] = set()
        self._next_look = 0.0
        self._obstacles: dict[int, str | None] = {}
        pinned = sorted({name for variant in variants for name in variant.program.pins()})
        self._signature: Callable[[Mapping[str, Any]], _Signature] = (
            partial(_signature_with, pinned) if pinned else _signature
        )
        # A GPU is opened only if a call gets as far as its variant.
        if not any(map(self._can_run, range(len(variants)))):
            lines = [f"  {variant}: {self._obstacles[n]}" for n, variant in enumerate(variants[:_LISTED])]
            more = [f"  and {len(variants) - _LISTED} more"] if len(variants) > _LISTED else []
            raise FarmError(
                "\n".join([f"no variant of {files.path} can run on this machine:", *lines, *more])
            )

    def _run(
        self, names: Sequence[str] | None, feeds: Mapping[str, Any], options: RunOptions | None, *, stay: bool
    ) -> list[Any]:
        places = self._places(names) if names else None
        feeds, executor, admitted = self._prepared(feeds, options)
        results = executor.run(feeds, admitted, places, options, stay=stay)
        self._watch_weights()
        return results

    def _prepared(
        self, feeds: Mapping[str, Any], options: RunOptions | None
    ) -> tuple[Mapping[str, Any], Executor, Admitted]:
        if options is not None:
            _check_run_options(options)
        self._watch_weights()
        signature = self._signature(feeds)
        if signature is None or signature[0] not in self._well_typed:
            if isinstance(feeds, Mapping):
                feeds = {name: unwrapped(given) for name, given in feeds.items()}
            feeds = typed_feeds(self._variants[0].program, feeds)
            if (signature := self._signature(feeds)) is not None:
                self._well_typed.add(signature[0])
        if (known := self._known.get(signature)) is None:
            known = self._choose(feeds)
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
                self._well_typed.clear()
            if signature is not None:
                self._known[signature] = known
        return feeds, known[0], known[1]

    def _watch_weights(self) -> None:
        """Before a call, since the file may have become shorter; after it, since it may have changed meanwhile."""
        if (now := time.monotonic()) > self._next_look:
            self._resources.files.require_unchanged()
            self._next_look = now + _SECONDS_BETWEEN_LOOKS

    def _places(self, names: Sequence[str]) -> list[int]:
        if isinstance(names, str):
            raise InputError(f'expected the names of outputs in a list, as ["{names}"]')
        try:
            return [self._outputs[name] for name in names]
        except KeyError as error:
            name = str(error.args[0])
            raise InputError(f'the model has no output "{name}"{did_you_mean(name, self._outputs)}') from None

    def _choose(self, feeds: Mapping[str, Any]) -> tuple[Executor, Admitted]:
        for number, variant in enumerate(self._variants):
            if why_unfit(variant.program, feeds) is None and self._can_run(number):
                executor = self._executor(number)
                return executor, executor.admit(feeds)
        raise no_fit(self._variants, feeds)

    def _executor(self, number: int) -> Executor:
        if number not in self._executors:
            files, variant = self._resources.files, self._variants[number]
            self._executors[number] = Executor(files, variant, resources=self._resources)
        return self._executors[number]

    def _can_run(self, number: int) -> bool:
        if number not in self._obstacles:
            self._obstacles[number] = why_not_here(self._variants[number])
        return self._obstacles[number] is None


def _signature(feeds: Mapping[str, Any]) -> _Signature:
    """All that the choice of a variant depends on. None unless the feeds are plain arrays, or tensors on a GPU."""
    if not isinstance(feeds, dict) or not _PLAIN.issuperset(map(type, given := feeds.values())):
        return None
    return (*feeds, *map(_DTYPE, given)), *map(_SHAPE, given)


def _signature_with(pinned: Sequence[str], feeds: Mapping[str, Any]) -> _Signature:
    """Where variants pin these inputs, the choice depends on their values too."""
    if (signature := _signature(feeds)) is None:
        return None
    return *signature, *(np.asarray(sole_element(feeds.get(name))).tobytes() for name in pinned)


def _check_run_options(options: RunOptions) -> None:
    if not hasattr(options, "terminate"):
        raise UsageError(f"expected run_options as a RunOptions, got a {type(options).__name__}")
    if hasattr(options, "add_active_adapter") and _adapter_test()(options):
        raise UsageError(
            "a bundle cannot honour RunOptions.add_active_adapter: pass the adapter's weights as inputs"
        )


@cache
def _adapter_test() -> Callable[[Any], bool]:
    with holding_off_forks():
        from farm_runtime.engines.unreadable_options import has_adapter

    return has_adapter


def _checked(threads: int | None) -> int | None:
    if threads is None or (hasattr(threads, "__index__") and not isinstance(threads, bool) and threads >= 0):
        return threads and operator.index(threads)
    raise UsageError(f"expected threads as a whole number, or 0 or None for the default, got {threads!r}")
