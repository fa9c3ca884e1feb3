"""The list of commands. Each imports what it needs only when it runs, so `farm --help` spares the driver's 330 ms."""

from typing import Annotated

import typer

from farm import __version__
from farm.cli import build_commands, bundle_commands, measuring_commands, model_commands
from farm.cli.cache_commands import cache_app
from farm.cli.streams import show, silence_libraries

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _show_version(asked: bool) -> None:
    if asked:
        show([f"compile-farm {__version__}"])
        raise typer.Exit


@app.callback()
def farm(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compiles each distinct part of an ONNX model once, on Ray workers, and caches it by content."""
    if context.invoked_subcommand != "build":  # It has --verbose, and decides for itself.
        silence_libraries()


for _command in (
    build_commands.build,
    build_commands.plan,
    build_commands.diff,
    build_commands.clean,
    bundle_commands.run,
    bundle_commands.verify,
    bundle_commands.export,
    bundle_commands.explain,
    measuring_commands.bench,
    measuring_commands.profile,
    model_commands.shapes,
    model_commands.init,
    model_commands.targets,
    model_commands.schema,
):
    app.command()(_command)
app.add_typer(cache_app, name="cache")
