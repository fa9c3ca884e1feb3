"""Lays a job's settings over the defaults, and the command line's over both."""

import contextlib
import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from farm.manifest.job import Job, Pins
from farm.manifest.limits import MAX_VALUES, MAX_VARIANTS, MAX_VARIANTS_PER_JOB
from farm.manifest.options import Options
from farm.manifest.places import Located, Problems
from farm.manifest.sections import ACCURACY_GATES, Expect, Settings
from farm.model.hub import HUB, HUB_FORMS, HubFile
from farm.stores.address import is_url, place_of, plain_path
from farm.targets import resolve_target
from farm_runtime.bundle.target import Target
from farm_runtime.errors import UsageError, did_you_mean

T = TypeVar("T")


@dataclass(frozen=True)
class Layer:
    settings: Settings
    place: Located
    folder: Path
    """What its relative paths start from."""

    def path(self, written: str) -> Path:
        return _path_of(written, self.folder)


def _path_of(written: str, folder: Path) -> Path:
    with contextlib.suppress(ValueError):  # No user's name has a NUL.
        written = os.path.expanduser(plain_path(written))  # noqa: PTH111
    # Links are not followed: a model's external data lies beside the link.
    return Path(os.path.normpath(folder / written))


def topmost(layers: Sequence[Layer], key: str) -> Layer:
    """The last layer that sets `key`. If none does, any has its default."""
    return next((layer for layer in reversed(layers) if key in layer.settings.model_fields_set), layers[0])


def stem_of(model: str, folder: Path) -> str:
    """A checkpoint's is the whole name of its repository or folder. A relative `model` starts from `folder`."""
    if (on_hub := HubFile.parse(model)) and not on_hub.file:
        return on_hub.repository.rpartition("/")[2]
    if not is_url(model) and os.path.isdir(path := _path_of(model, folder)):  # noqa: PTH112
        return path.name
    return PurePosixPath(model.partition("?")[0] if is_url(model) else plain_path(model)).stem


class JobMaker:
    """Makes the jobs of one batch. What is wrong goes to `problems`, and then the job is of no use."""

    def __init__(self, custom_targets: Mapping[str, Sequence[str]], problems: Problems) -> None:
        self._custom_targets = custom_targets
        self._problems = problems
        self._resolved: dict[str, Target | UsageError] = {}
        self._variants = self._dims = 0

    def make(self, name: str, place: Located, layers: Sequence[Layer]) -> Job:
        """`layers` run from the weakest to the strongest."""
        holder = topmost(layers, "model")
        targets = self.targets(topmost(layers, "targets"))
        shapes = {key: tuple(dims) for layer in layers for key, dims in layer.settings.shapes.items()}
        bindings = self._bindings(name, place, layers, len(targets))
        padding = topmost(layers, "padding").settings.padding
        return Job(
            name=name,
            model=self._model(holder, holder.settings.model, "model"),
            bindings=tuple(dims for dims, _ in bindings),
            pins=tuple(pins for _, pins in bindings),
            input_shapes=shapes,
            targets=targets,
            options=_options(layers),
            inputs=self._inputs(topmost(layers, "inputs")),
            padding=None if padding.lower() in ("", "none") else padding,
            expect=self.expect(layers),
            place=str(place),
            places_of_dims=_places_of_dims(layers),
        )

    def targets(self, layer: Layer) -> tuple[Target, ...]:
        by_name: dict[str, Target] = {}
        for index, name in enumerate(layer.settings.targets):
            if name not in self._resolved:
                try:
                    self._resolved[name] = resolve_target(name, self._custom_targets)
                except UsageError as error:
                    self._resolved[name] = error
            if isinstance(target := self._resolved[name], Target):
                by_name[target.name] = target
            else:
                self._problems.add(layer.place.at("targets", index), str(target))
        return tuple(by_name.values())

    def expect(self, layers: Sequence[Layer]) -> Expect:
        """Key by key. A null lifts the gate of a layer below."""
        merged: dict[str, Any] = {}
        places: dict[str, Located] = {}
        for layer in layers:
            given = layer.settings.expect
            for key in given.model_fields_set if given else ():
                merged[key], places[key] = getattr(given, key), layer.place.at("expect", key)
                if key == "reference" and merged[key] is not None:
                    merged[key] = self._model(layer, merged[key], "expect", key)
        expect = Expect(**merged)
        for key in () if merged.keys() & ACCURACY_GATES else ("reference", "outputs"):
            if merged.get(key):
                self._problems.add(
                    places[key], f'"{key}" needs a gate to judge by: {", ".join(ACCURACY_GATES)}'
                )
        return expect

    def _model(self, layer: Layer, model: str, *keys: str) -> str:
        place = layer.place.at(*keys)
        if not model.startswith(HUB):
            return model and str(self._file(layer, model, place, keys[-1]))
        if HubFile.parse(model) is None:
            self._problems.add(place, f'{keys[-1]} "{model}" should be a path, {HUB_FORMS}')
        return model

    def _inputs(self, layer: Layer) -> tuple[Path | str, ...]:
        return tuple(
            self._file(layer, written, layer.place.at("inputs", index), "inputs")
            for index, written in enumerate(layer.settings.inputs)
        )

    def _file(self, layer: Layer, written: str, place: Located, role: str) -> Path | str:
        """A URL stays text, and its store is not asked yet."""
        if is_url(written):
            try:
                return str(place_of(written))
            except UsageError as error:
                self._problems.add(place, f"{role}: {error}")
                return ""
        if cause := why_no_file(path := layer.path(written), may_be_folder=role != "inputs"):
            self._problems.add(place, f"{role} {cause}")
        return path

    def _bindings(
        self, name: str, place: Located, layers: Sequence[Layer], targets: int
    ) -> list[tuple[Mapping[str, int], Pins]]:
        *written, pin_flags, dim_flags = (layer.settings for layer in layers)
        shared_dims = {dim: sizes for each in written for dim, sizes in each.dims.items()}
        shared_pins = {pin: values for each in written for pin, values in each.pins.items()}
        combinations, count = list[tuple[Mapping[str, int], Pins]](), 0
        for exact in topmost(layers, "variants").settings.variants:
            dims, pins = shared_dims | exact.dims | dim_flags.dims, shared_pins | exact.pins | pin_flags.pins
            variants = max(targets, 1) * math.prod([*map(len, dims.values()), *map(len, pins.values())])
            count += variants
            if count > MAX_VARIANTS_PER_JOB:
                self._problems.add(place, f'job "{name}" has more than {MAX_VARIANTS_PER_JOB:,} variants')
                return []
            self._spend(place, variants, dims=variants * (len(dims) + len(pins)))
            combinations += itertools.product(each_choice(dims), each_choice(pins))
        return list({tuple(frozenset(part.items()) for part in each): each for each in combinations}.values())

    def _spend(self, place: Located, variants: int, dims: int) -> None:
        self._variants += variants
        self._dims += dims
        if self._variants > MAX_VARIANTS or self._dims > MAX_VALUES:
            limits = f"{MAX_VARIANTS:,} variants, or {MAX_VALUES:,} dims in them"
            self._problems.add(place, f"the jobs up to here have more than {limits}")
            self._problems.raise_any()


def why_no_file(path: Path, *, may_be_folder: bool = False) -> str | None:
    if any("\ud800" <= letter <= "\udfff" for letter in str(path)):
        return f'"{path}" has a name that is not UTF-8, which no bundle or report can hold; rename it'
    try:
        if path.is_file() or (may_be_folder and path.is_dir()):
            return None
        if path.exists():
            return f'"{path}" is not a file'
        siblings = [each.name for each in itertools.islice(path.parent.glob("*"), 1000)]
    except (OSError, ValueError) as error:
        return f'"{path}" cannot be read: {getattr(error, "strerror", error)}'
    nearest = did_you_mean(path.name, siblings)
    return f'"{path}" does not exist{nearest if nearest.endswith("?") else ""}'


def each_choice(listed: Mapping[str, Sequence[T | None]]) -> list[dict[str, T]]:
    """Every way to take one value for each name. A name that takes None is left out."""
    return [
        {name: value for name, value in zip(listed, values, strict=True) if value is not None}
        for values in itertools.product(*listed.values())
    ]


def _options(layers: Sequence[Layer]) -> Options:
    merged: dict[str, Any] = {}
    for layer in layers:
        given = layer.settings.options
        for name in given.model_fields_set if given else ():
            value = getattr(given, name)
            if isinstance(value, dict):
                value = merged.get(name, {}) | value
            elif value and _is_path(name, value):
                value = str(layer.path(value))
            merged[name] = value
    return Options(**merged)


def _is_path(option: str, value: Any) -> bool:
    return option in ("record_core", "dump_ir_dir") or (
        option == "compiler" and bool(re.search("[/~]", value))
    )


def _places_of_dims(layers: Sequence[Layer]) -> dict[str, str]:
    *written, pin_flags, dim_flags = layers
    places: dict[str, Located] = {}
    for layer in written:
        for input_name, dims in layer.settings.shapes.items():
            names = [input_name, *(dim for dim in dims if isinstance(dim, str))]
            places |= dict.fromkeys(names, layer.place.at("shapes", input_name))
    for layer in written:
        places |= {pin: layer.place.at("pins", pin) for pin in layer.settings.pins}
        places |= {dim: layer.place.at("dims", dim) for dim in layer.settings.dims}
    layer = topmost(layers, "variants")
    for index, exact in reversed(list(enumerate(layer.settings.variants))):
        places |= {pin: layer.place.at("variants", index, "pins", pin) for pin in exact.pins}
        places |= {dim: layer.place.at("variants", index, dim) for dim in exact.dims}
    places |= dict.fromkeys(pin_flags.settings.pins, pin_flags.place)
    places |= dict.fromkeys(dim_flags.settings.dims, dim_flags.place)
    return {name: str(place) for name, place in places.items()}
