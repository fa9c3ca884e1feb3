"""The commands about whole builds: `farm build`, `farm plan`, `farm diff` and `farm clean`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from farm.api import DEFAULT_OUTPUT
from farm.cli.flags import (
    CacheFlag,
    Dims,
    Gates,
    Jobs,
    Json,
    Padding,
    Pins,
    Samples,
    Settings,
    Source,
    Targets,
)
from farm.cli.streams import show, show_result, silence_libraries
from farm_runtime.errors import UsageError

if TYPE_CHECKING:
    from farm.manifest import Job

_IGNORED = "Ignored, so that a build's command line can be reused."


def build(
    source: Source,
    dim: Dims = None,
    pin: Pins = None,
    target: Targets = None,
    settings: Settings = None,
    expect: Gates = None,
    padding: Padding = None,
    inputs: Samples = None,
    job: Jobs = None,
    output: Annotated[
        str, Option("--output", "-o", metavar="DIR|URL", help="Where the bundles and the report go.")
    ] = DEFAULT_OUTPUT,
    cache: CacheFlag = None,
    cache_read_only: Annotated[bool, Option("--cache-read-only", help="Never write to the cache.")] = False,
    address: Annotated[
        str | None, Option(metavar="A", help="A Ray cluster to join; without it, a private local Ray.")
    ] = None,
    slots: Annotated[
        int | None, Option(min=1, metavar="N", help="Slots of the local Ray; one a core by default.")
    ] = None,
    verify: Annotated[bool, Option("--verify", help="Compare each bundle with onnxruntime.")] = False,
    bench: Annotated[
        bool, Option("--bench", help="Time each variant beside onnxruntime, for the report.")
    ] = False,
    as_json: Json = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print only warnings and errors.")] = False,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Show the output of Ray and other libraries, and tracebacks.")
    ] = False,
) -> None:
    """Build a bundle for each job."""
    from farm.cli.head_start import head_start

    if not verbose:
        silence_libraries()
    with head_start(cache, address, slots, verbose=verbose) as ahead:
        from farm.building.driver import Driver
        from farm.cli.progress import progress
        from farm.cli.summary import build_summary
        from farm.stores.address import place_of

        jobs, place = (
            _jobs(source, dim, pin, target, settings, expect, padding, inputs, job),
            place_of(output),
        )
        with progress(quiet=quiet, live=not verbose) as listener:
            driver = Driver(
                jobs,
                listener,
                cache=cache,
                cache_read_only=cache_read_only,
                address=address,
                slots=slots,
                verbose=verbose,
                ahead=ahead,
            )
            report = driver.build(place, verify=verify, bench=bench)
    show_result(report, as_json, () if quiet else build_summary(report, place, _tuned(jobs)))
    raise Exit(0 if report.ok else 1)


def plan(
    source: Source,
    dim: Dims = None,
    pin: Pins = None,
    target: Targets = None,
    settings: Settings = None,
    expect: Gates = None,
    padding: Padding = None,
    inputs: Samples = None,
    job: Jobs = None,
    output: Annotated[str | None, Option("--output", "-o", metavar="DIR", help=_IGNORED)] = None,
    cache: CacheFlag = None,
    address: Annotated[str | None, Option(metavar="A", help=_IGNORED)] = None,
    as_json: Json = False,
) -> None:
    """Show what a build would do and cost. Compiles nothing."""
    from farm.building.driver import Driver
    from farm.cli.progress import progress
    from farm.cli.summary import plan_summary

    jobs = _jobs(source, dim, pin, target, settings, expect, padding, inputs, job)
    with progress(quiet=True) as listener:
        report = Driver(jobs, listener, cache=cache).plan()
    show_result(report, as_json, plan_summary(report, _tuned(jobs)))
    raise Exit(0 if report.ok else 1)


def diff(
    old: Annotated[str, Argument(help="The earlier build's report.json, or its folder.")],
    new: Annotated[str, Argument(help="The later build's.")],
    threshold: Annotated[
        float, Option(min=0, metavar="PERCENT", help="The least change in latency or memory that counts.")
    ] = 5.0,
    markdown: Annotated[bool, Option("--markdown", help="Print a table for a CI summary.")] = False,
    as_json: Json = False,
) -> None:
    """Say what changed between two builds. Exits 1 if something got worse."""
    from farm.cli.diff_text import markdown_diff, plain_diff
    from farm.reporting.diff import diff_reports, read_report

    if markdown and as_json:
        raise UsageError("give either --markdown or --json")
    if not threshold >= 0:
        raise UsageError("--threshold should be a number")
    found = diff_reports(read_report(old), read_report(new), threshold / 100)
    show_result(found, as_json, markdown_diff(found) if markdown else plain_diff(found))
    raise Exit(1 if found.is_worse else 0)


def clean(
    manifests: Annotated[list[str], Argument(help="Every manifest that builds into the folder.")],
    output: Annotated[
        str, Option("--output", "-o", metavar="DIR", help="The builds' output folder.")
    ] = DEFAULT_OUTPUT,
    dry_run: Annotated[bool, Option("--dry-run", "-n", help="Only say what would be removed.")] = False,
) -> None:
    """Remove the bundles of jobs that have left the manifest."""
    from farm.cli.summary import clean_summary
    from farm.manifest import read_job_names
    from farm.output import cleaning
    from farm.stores.address import local_path

    folder = local_path(output, "`farm clean`")
    jobs = {name for manifest in manifests for name in read_job_names(manifest)}
    for line in clean_summary(cleaning.clean(folder, jobs, dry_run=dry_run), dry_run=dry_run):
        show([line])


def _jobs(
    source: str,
    dims: list[str] | None,
    pins: list[str] | None,
    targets: list[str] | None,
    settings: list[str] | None,
    gates: list[str] | None,
    padding: str | None,
    inputs: list[str] | None,
    only: list[str] | None,
) -> tuple["Job", ...]:
    from farm.manifest import parse_dim_flags, parse_expect_flags, parse_pin_flags, parse_set_flags, read_jobs

    sizes, values = parse_dim_flags(dims or ()), parse_pin_flags(pins or ())
    options, expect = parse_set_flags(settings or ()), parse_expect_flags(gates or ())
    return read_jobs(
        source,
        dims=sizes,
        pins=values,
        targets=targets or (),
        options=options,
        expect=expect,
        padding=padding,
        inputs=inputs or (),
        only=only or (),
    ).jobs


def _tuned(jobs: tuple["Job", ...]) -> set[str]:
    return {job.name for job in jobs if job.options.tuning != "none"}
