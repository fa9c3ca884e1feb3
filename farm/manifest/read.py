"""Reads the jobs of a build, and finds all that is wrong with them before any work starts."""

import fnmatch
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from farm.manifest.job import Batch, Pins, folder_identity, why_unfit_for_folder
from farm.manifest.layers import JobMaker, Layer, each_choice, stem_of, topmost, why_no_file
from farm.manifest.limits import MAX_BYTES, MAX_JOBS, MAX_VALUES
from farm.manifest.places import Located, Problems
from farm.manifest.sections import FORMAT, Expect, JobSection, Manifest, Settings, is_ignored_key, listed
from farm.manifest.validate import validated
from farm.stores.address import is_url, plain_path
from farm.targets import canonical_name
from farm_runtime.errors import UsageError, did_you_mean

_MANIFEST_SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class _Draft:
    """A job before the command line is applied."""

    name: str
    place: Located
    layers: tuple[Layer, ...]


def read_jobs(
    source: object,
    *,
    dims: Mapping[str, int | Sequence[int]] = {},
    pins: Mapping[str, object] = {},
    targets: Sequence[str] = (),
    options: Mapping[str, object] = {},
    expect: Mapping[str, object] = {},
    padding: str | None = None,
    inputs: Sequence[str] = (),
    only: Sequence[str] = (),
    name: str | None = None,
) -> Batch:
    """`source` is a manifest, or one model whose job gets `name`. `dims`, `pins`, `targets`, `options`,
    `expect`, `padding` and `inputs` override every job's.

    `only` chooses jobs by name or glob pattern. Raises one UsageError, with a line for each problem.
    """
    problems, model = Problems(), None
    if isinstance(source, str | os.PathLike):
        path = os.fsdecode(source)
    else:
        from farm.model.unsaved import in_memory

        path, model = "", in_memory(source)
    if (from_manifest := _is_manifest(path)) and name is not None:
        raise UsageError(f"{path} is a manifest, which names its own jobs; `name` is for one model")
    if not path and not model:
        raise UsageError("name a manifest or a model")
    drafts, custom_targets = (
        _read_manifest(path, problems) if from_manifest else ([_lone_model(path, name)], {})
    )
    _check_names(drafts, problems)

    maker = JobMaker(custom_targets, problems)
    flags = _flag_layers(dims, pins, targets, options, expect, padding, inputs, problems)
    for layer in (layer for draft in drafts for layer in draft.layers):
        if "targets" in layer.settings.model_fields_set:
            maker.targets(layer)  # A mistyped one is refused even where another overrides it.
    chosen = _chosen(drafts, listed(only), problems)
    jobs = tuple(maker.make(draft.name, draft.place, (*draft.layers, *flags)) for draft in chosen)
    problems.raise_any()
    if model:
        jobs = tuple(replace(job, model=model.name, in_memory=model) for job in jobs)
    return Batch(jobs, from_manifest)


def read_job_names(manifest: str) -> list[str]:
    """Neither the jobs' files nor their targets need exist here."""
    if not _is_manifest(manifest):
        raise UsageError(
            f"{manifest} is no manifest: the name of one ends in {', '.join(_MANIFEST_SUFFIXES)}"
        )
    problems = Problems()
    drafts, _ = _read_manifest(manifest, problems)
    _check_names(drafts, problems)
    problems.raise_any()
    return [draft.name for draft in drafts]


def read_pins(pins: Mapping[str, object]) -> Sequence[Pins]:
    """Each combination of the values, which are written as for `read_jobs`."""
    problems = Problems()
    settings = validated(Settings, Located({"pins": pins}, "--pin"), problems)
    problems.raise_any()
    return each_choice(settings.pins)


def read_expect(expect: Mapping[str, object]) -> Expect:
    """Of a command that has no jobs."""
    problems, place = Problems(), Located({"expect": expect}, "")
    layer = Layer(validated(Settings, place, problems), place, Path.cwd())
    merged = JobMaker({}, problems).expect([layer])
    problems.raise_any()
    return merged


def _flag_layers(
    dims: object,
    pins: object,
    targets: Sequence[str],
    options: object,
    expect: object,
    padding: object,
    inputs: Sequence[str],
    problems: Problems,
) -> list[Layer]:
    """The pins and the dims come last, since they override a job's `variants` too."""
    places = [
        Located({"options": options}, "--set"),
        Located({"expect": expect}, "--expect"),
        Located({"padding": padding}, "--padding"),
        Located({"inputs": inputs or None}, "--input"),
        Located({"targets": targets or None}, "--target"),
        Located({"pins": pins}, "--pin"),
        Located({"dims": dims}, "--dim"),
    ]
    return [Layer(validated(Settings, place, problems), place, Path.cwd()) for place in places]


def _is_manifest(source: str) -> bool:
    return source.lower().endswith(_MANIFEST_SUFFIXES) and not is_url(source)


def _lone_model(model: str, name: str | None) -> _Draft:
    """`model` is empty for one in memory."""
    nowhere, name = (
        Located(None, ""),
        (stem_of(model, Path.cwd()) if model else "model") if name is None else str(name),
    )
    return _Draft(name, nowhere, (Layer(Settings(model=model), nowhere, Path.cwd()),))


def _read_manifest(source: str, problems: Problems) -> tuple[list[_Draft], Mapping[str, Sequence[str]]]:
    path = Path(os.path.expanduser(plain_path(source))).absolute()  # noqa: PTH111
    root = _parse(path, source, problems)
    apart = frozenset({"format", "jobs", "defaults", *filter(is_ignored_key, root.value)})
    manifest = validated(Manifest, root, problems, skip=apart)
    _check_custom_names(root.at("custom_targets"), manifest, problems)

    folder = path.parent.resolve()
    shared = (
        Layer(Settings(options=manifest.options), root, folder),
        Layer(validated(Settings, root.at("defaults"), problems), root.at("defaults"), folder),
    )
    drafts = []
    places = _job_places(root, problems)
    if len(places) * (root.at("defaults").size() + root.at("options").size()) > MAX_VALUES:
        raise UsageError(f"{root}: more than {MAX_VALUES:,} values, with the defaults counted for each job")
    for place in places:
        section = validated(JobSection, place, problems)
        layers = (*shared, Layer(section, place, folder))
        model = topmost(layers, "model").settings.model
        if not model and isinstance(place.value or {}, dict) and not _has_faulty_model(layers):
            problems.add(place, 'this job needs a "model"')
        if "name" in section.model_fields_set:
            drafts.append(_Draft(section.name, place, layers))
        elif model:
            drafts.append(_Draft(stem_of(model, topmost(layers, "model").folder), place, layers))
    return drafts, manifest.custom_targets


def _has_faulty_model(layers: Sequence[Layer]) -> bool:
    """Then it has been reported already."""
    return any(layer.place.at("model").value and not layer.settings.model for layer in layers[1:])


def _parse(path: Path, source: str, problems: Problems) -> Located:
    from farm.manifest.document import parse_document

    if cause := why_no_file(path):
        raise UsageError(f"manifest {cause}")
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{source}: {error.strerror}") from error
    if len(text) > MAX_BYTES:
        raise UsageError(f"{source}: a manifest may have at most {MAX_BYTES // 2**20} MiB")

    root = parse_document(text, source, problems)
    if not isinstance(root.value, dict):
        raise UsageError(f'{root}: a manifest is a mapping, with its list of jobs under "jobs"')
    if (format_ := root.at("format")).value not in (None, str(FORMAT)):
        raise UsageError(f"{format_}: this release reads only manifests of format {FORMAT}")
    return root


def _job_places(root: Located, problems: Problems) -> list[Located]:
    jobs = root.at("jobs")
    if not jobs.value:
        problems.add(jobs, 'no jobs; list them under "jobs"')
        return []
    count = len(listed(jobs.value))
    if count > MAX_JOBS:
        raise UsageError(f"{jobs}: more than {MAX_JOBS:,} jobs")
    return [jobs.at(index) for index in range(count)]


def _check_custom_names(place: Located, manifest: Manifest, problems: Problems) -> None:
    """A name may hide a listed one, or each target that a release adds would break someone's manifest."""
    seen = set()
    for name in manifest.custom_targets:
        if not re.fullmatch(r"\w[\w.+-]{0,63}", name):
            problems.add(
                place.at(name), f'a target\'s name has up to 64 letters, digits and "._+-", unlike "{name}"'
            )
        elif canonical_name(name) == "host" or name.lower() in seen:
            problems.add(place.at(name), f'there is already a target "{name}"; choose another name')
        seen.add(name.lower())


def _check_names(drafts: Sequence[_Draft], problems: Problems) -> None:
    first: dict[str, _Draft] = {}
    for draft in drafts:
        place = draft.place.at("name")
        if cause := why_unfit_for_folder(draft.name):
            advice = 'choose another "name"' if place.line else "rename the file, or give the job a name"
            problems.add(place, f'job name "{draft.name}" {cause}, so it cannot name a bundle; {advice}')
        elif (other := first.setdefault(folder_identity(draft.name), draft)) is not draft:
            line = other.place.at("name").line
            problems.add(place, f'duplicate job name "{draft.name}": line {line} has "{other.name}"')


def _chosen(drafts: list[_Draft], patterns: Sequence[str], problems: Problems) -> list[_Draft]:
    if not patterns:
        return drafts
    names = [draft.name for draft in drafts]
    chosen: set[str] = set()
    for pattern in patterns:
        matches = [pattern] if pattern in names else fnmatch.filter(names, pattern)
        if not matches:
            problems.add(Located(pattern, ""), f'no job "{pattern}"{did_you_mean(pattern, names)}')
        chosen.update(matches)
    return [draft for draft in drafts if draft.name in chosen]
