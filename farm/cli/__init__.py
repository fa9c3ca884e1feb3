"""The `farm` command. Results go to stdout; progress and diagnostics to stderr."""

import gc
import os
import sys

from farm.errors import FarmError, UsageError


def main() -> None:
    # A graph is millions of objects that all stay alive, and the default would scan them over and over.
    gc.set_threshold(200_000, 50, 100)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from farm.cli.commands import app
    from farm.cli.text import printable

    try:
        app(prog_name="farm")
    except FarmError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
