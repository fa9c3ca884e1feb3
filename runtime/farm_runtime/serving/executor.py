"""Runs one variant: its compiled segments on IREE, and its fallback steps on onnxruntime."""

import contextlib
import secrets
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from farm_runtime.bundle.calls import number_uses
from farm_runtime.bundle.control import Barred
from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.format import Variant
from farm_runtime.bundle.padding import Padding
from farm_runtime.bundle.protos import as_dtype
from farm_runtime.bundle.segments import Compound, Part, ProgramBlock, Segment, block_of
from farm_runtime.bundle.step import ProgramStep
from farm_runtime.engines.device import Device, DeviceTensor, view_behind
from farm_runtime.engines.iree_module import View
from farm_runtime.errors import FarmError, InputError
from farm_runtime.forks import cached_property
from farm_runtime.serving.groups import run_groups, schedule_of
from farm_runtime.serving.guards import Admitted, Guard
from farm_runtime.serving.in_place import Caches, bound_in_place, successions
from farm_runtime.serving.lane import Lane
from farm_runtime.serving.refusals import RUNTIME_ERRORS, explained
from farm_runtime.serving.resources import Resources
from farm_runtime.serving.results import hand_over
from farm_runtime.serving.shortcut import Shortcut, has_shortcut
from farm_runtime.serving.walking import Walk, on_host

_GROUPS_KEPT = 256


class RunOptions(Protocol):
    terminate: bool


class TracedStep(NamedTuple):
    """One run of a step, with its values on the host."""

    number: int
    step: ProgramStep
    inputs: list[Any]
    results: list[Any]


class _Call:
    """One call's values, by number: arrays, tensors on a device, and whatever onnxruntime returns."""

    __slots__ = ("barred", "is_in_place", "lane", "lent", "unready", "values")

    def __init__(
        self, values: dict[int, Any], unready: frozenset[ProgramStep], barred: Barred, lane: Lane
    ) -> None:
        self.values, self.unready, self.barred, self.lane = values, unready, barred, lane
        self.is_in_place = False
        self.lent: list[Any] = []
        """The memory that compiled code read and that is not this call's own. A result may lie in it."""


class Executor:
    """Loads nothing until it runs. Its feeds must have the right names, types and declared dims.

    Any number of threads may call it at once.
    """

    def __init__(
        self,
        files: BundleFiles,
        variant: Variant,
        *,
        seed: int | None = None,
        resources: Resources | None = None,
    ) -> None:
        self.variant, self._program = variant, variant.program
        self._resources = resources or Resources(files, seed=seed)
        self.fallback = self._resources.fallback
        self._guard = Guard(files, self._program, self.fallback)
        self._inputs = {port.name: port.value for port in self._program.inputs}
        self._names = {port.value: port.name for port in self._program.inputs}
        self._seed = next((port.name for port in self._program.inputs if port.is_seed), None)
        self._outputs = [port.value for port in self._program.outputs]
        # On a GPU, one more call costs more than the padding does.
        self._padding = self._program.padding if variant.target.is_cpu else None
        self._admitted_groups: dict[Hashable, Admitted] = {}

    def load(self) -> None:
        """Does now what the first call would have to."""
        if self.variant.module:
            self._resources.module(self.variant)
        if self._padding and self._threads_for_groups() > 1:
            self._single_threaded.load()
        for step in self._program.steps:
            if not step.piece:
                self.fallback.load(step)

    def admit(self, feeds: Mapping[str, Any]) -> Admitted:
        """Checks their sizes. The answer holds for all feeds of these names and shapes."""
        return self._guard.admit(self.inputs_of(feeds))

    def run(
        self,
        feeds: Mapping[str, Any],
        admitted: Admitted | None = None,
        places: Sequence[int] | None = None,
        options: RunOptions | None = None,
        *,
        stay: bool = False,
        in_place: bool = False,
    ) -> list[Any]:
        """The outputs at these places, or all. With `stay`, none is copied off its device.

        With `in_place` too, the feeds hold `caches`, which are overwritten.
        """
        _go_on(options)
        feeds = self._seeded(feeds)
        if self._padding and not in_place:
            admitted = admitted or self.admit(feeds)
            with contextlib.suppress(InputError):  # The plain call may take them, or says why not.
                if results := self._run_unpadded(self._padding, feeds, places, options):
                    return results
        return self._run_plain(feeds, admitted, places, options, stay=stay, in_place=in_place)

    def _run_unpadded(
        self,
        padding: Padding,
        feeds: Mapping[str, Any],
        places: Sequence[int] | None,
        options: RunOptions | None,
    ) -> list[Any] | None:
        if not (schedule := schedule_of(padding, feeds, self._threads_for_groups())):
            return None
        ports, executor = self._program.outputs, self._twin() if schedule.is_single_threaded else self
        names = [ports[place].name for place in places or range(len(ports))]
        return run_groups(padding, feeds, schedule, names, partial(executor._run_group, places, options))

    def _threads_for_groups(self) -> int:
        """Steps on onnxruntime have threads of their own, and would pack their weights again for a twin."""
        return self._resources.threads() if self._program.is_whole and self.variant.module else 1

    def _twin(self) -> "Executor":
        self._resources.module(self.variant)
        return self._single_threaded

    @cached_property
    def _single_threaded(self) -> "Executor":
        return Executor(self._resources.files, self.variant, resources=self._resources.single_threaded)

    def _run_group(
        self, places: Sequence[int] | None, options: RunOptions | None, feeds: Mapping[str, Any]
    ) -> list[Any]:
        shapes = tuple((name, getattr(given, "shape", None)) for name, given in feeds.items())
        if (admitted := self._admitted_groups.get(shapes)) is None:
            if len(self._admitted_groups) >= _GROUPS_KEPT:
                self._admitted_groups.clear()
            admitted = self._admitted_groups[shapes] = self.admit(feeds)
        return self._run_plain(feeds, admitted, places, options, stay=False, in_place=False)

    def _run_plain(
        self,
        feeds: Mapping[str, Any],
        admitted: Admitted | None,
        places: Sequence[int] | None,
        options: RunOptions | None,
        *,
        stay: bool,
        in_place: bool,
    ) -> list[Any]:
        lanes = self._resources.lanes()
        lane = lanes.take()
        if (
            admitted
            and not stay
            and (shortcut := lane.shortcuts.get(admitted, lambda: self._shortcut(feeds, admitted, lane)))
            and shortcut.take(feeds)
        ):
            try:
                results = shortcut.run(places)
            except RUNTIME_ERRORS as error:
                raise explained(error, shortcut.context, self._resources.files, self.variant) from None
        else:
            call = self._begin(feeds, admitted or self.admit(feeds), lane)
            call.is_in_place = in_place
            results = self._run_steps(call, places, options, stay=stay)
        # After an error the lane is dropped instead, because work that was queued may still be using it.
        lanes.give_back(lane)
        _go_on(options)
        return results

    def caches(self, feeds: Mapping[str, Any], targets: Mapping[str, Any]) -> Caches | None:
        """The feeds that a call can update where they lie, given the memory that is bound for outputs."""
        if not self._successions:
            return None
        return bound_in_place(self._successions, self._resources.module(self.variant).device, feeds, targets)

    @cached_property
    def _successions(self) -> dict[str, str]:
        is_straight = self._program.is_whole and self._program.order is None and self.variant.module
        return successions(self._program, self._resources.module(self.variant)) if is_straight else {}

    @cached_property
    def _presents(self) -> list[int]:
        """A decoder's caches have allocations of their own, so even small ones are handed over with no copy."""
        names = set(self._successions.values())
        return [port.value for port in self._program.outputs if port.name in names]

    def trace(self, feeds: Mapping[str, Any]) -> Iterator[TracedStep]:
        """Runs one cluster at a time. One in a body comes as often as it runs."""
        call = self._begin(self._seeded(feeds), self.admit(feeds), Lane())
        for segment in Walk(call.values, call.barred, lambda _: False, lambda: None).parts(self._block):
            assert isinstance(segment, Segment)
            for number, step in enumerate(segment.steps, segment.first):
                self._run_step(step, call)
                ends = (
                    [on_host(call.values[value]) for value in side] for side in (step.inputs, step.outputs)
                )
                yield TracedStep(number, step, *ends)

    def _seeded(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._seed is None or self._seed in feeds:
            return feeds
        fixed = self._resources.seed
        return {**feeds, self._seed: np.array(secrets.randbits(63) if fixed is None else fixed, np.int64)}

    def _shortcut(self, feeds: Mapping[str, Any], admitted: Admitted, lane: Lane) -> Shortcut | None:
        values = self.inputs_of(feeds)
        if not (self.variant.target.is_cpu and has_shortcut(self._program, values, admitted)):
            return None
        return Shortcut(lane.context(self._resources.module(self.variant)), self._program, values, admitted)

    def _begin(self, feeds: Mapping[str, Any], admitted: Admitted, lane: Lane) -> _Call:
        values = self.inputs_of(feeds)
        barred = admitted.barred
        if admitted.check and (more := admitted.check({v: on_host(values[v]) for v in admitted.reads})):
            barred = {**barred, **more}
        return _Call(values, admitted.unready, barred, lane)

    def _run_steps(
        self, call: _Call, places: Sequence[int] | None, options: RunOptions | None, *, stay: bool
    ) -> list[Any]:
        walk = Walk(call.values, call.barred, partial(_runs_whole, call), partial(_go_on, options))
        for part in walk.parts(self._block):
            _go_on(options)
            if part.function and not part.is_watched and _is_fit(part.steps, part.inputs, call):
                self._call(part.function, None, part, call)
            else:
                for step in part.steps:
                    self._run_step(step, call)
        for value in () if call.is_in_place else self._presents:
            if type(cache := call.values[value]) is DeviceTensor:
                call.values[value] = cache.shared()
        wanted = self._outputs if places is None else [self._outputs[place] for place in places]
        given = [call.values[value] for value in wanted if value in self._names]
        return hand_over([call.values[value] for value in wanted], call.lent, given, stay=stay)

    def inputs_of(self, feeds: Mapping[str, Any]) -> dict[int, Any]:
        """By the numbers of their values, and with the defaults."""
        values = self._defaults.copy()
        for name, given in feeds.items():
            if name in self._inputs:  # A variant that is all on onnxruntime takes no seed.
                values[self._inputs[name]] = given
        return values

    @cached_property
    def _block(self) -> ProgramBlock:
        return block_of(self._program)

    @cached_property
    def _defaults(self) -> dict[int, Any]:
        """An optional input that is not given is None."""
        return {
            port.value: None if port.default is None else self._resources.files.parameter_array(port.default)
            for port in self._program.inputs
            if port.default is not None or port.type.startswith("optional")
        }

    @cached_property
    def _uses(self) -> dict[str, dict[tuple[int, ...], int]]:
        return number_uses(step.as_call() for step in self._program.steps if step.piece)

    def _run_step(self, step: ProgramStep, call: _Call) -> None:
        if step.piece and _is_fit([step], step.inputs, call):
            self._call(step.piece, self._uses[step.piece][step.parameters], step, call)
        else:
            results = self.fallback.run(step, [on_host(call.values[value]) for value in step.inputs])
            call.values.update(zip(step.outputs, results, strict=True))

    def _call(self, function: str, use: int | None, ends: ProgramStep | Part, call: _Call) -> None:
        context = call.lane.context(self._resources.module(self.variant), call.is_in_place)
        device, listed = context.device, self._program.values
        try:
            results = context.call(function, [self._view(value, device, call) for value in ends.inputs], use)
        except RUNTIME_ERRORS as error:
            step = self._program.steps.index(ends) if isinstance(ends, ProgramStep) else None
            raise explained(error, context, self._resources.files, self.variant, step) from None
        for value, view in zip(ends.outputs, results, strict=True):
            call.values[value] = DeviceTensor(device, view, as_dtype(listed[value].dtype))

    def _view(self, value: int, device: Device, call: _Call) -> View:
        held = call.values[value]
        if type(held) is DeviceTensor:
            if held.device is device:
                return held.view
            held = held.copy()
        name = self._names.get(value)
        if name is None:
            return device.tensor(held).view
        if held is self._defaults.get(value):
            default = self._resources.module(self.variant).constant(name, self._defaults[value])
            call.lent.append(default)
            return default.view
        if not device.is_cpu or not held.size:
            return device.tensor(held).view
        if held.base is None or (view := view_behind(held)) is None:
            view, held = call.lane.stage(device, name, held)
        call.lent.append(held)
        return view


def _go_on(options: RunOptions | None) -> None:
    if options is not None and options.terminate:
        raise FarmError("the call was ended, because its RunOptions.terminate is set")


def _runs_whole(call: _Call, compound: Compound) -> bool:
    """Whether its function in the module can be trusted with this call, whichever way that goes."""
    if not compound.function or compound.is_watched or not compound.bodies.isdisjoint(call.barred):
        return False
    return _is_fit(compound.steps, compound.inputs, call)


def _is_fit(steps: Sequence[ProgramStep], inputs: Sequence[int], call: _Call) -> bool:
    """Whether their compiled code can be trusted with inputs of these sizes."""
    if call.unready and not call.unready.isdisjoint(steps):
        return False
    for value in inputs:
        if 0 in call.values[value].shape:
            return all(step.handles_empty for step in steps)
    return True
