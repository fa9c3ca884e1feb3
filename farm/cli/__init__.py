"""The `farm` command. Results go to stdout; progress and diagnostics to stderr."""

import gc
import os
import sys

from farm.cli.streams import tell
from farm_runtime.errors import FarmError, UsageError

_INTERRUPTED = 130


def main() -> None:
    # A graph is millions of objects that all stay alive, and the default would scan them over and over.
    gc.set_threshold(200_000, 50, 100)
    # To find its plug-ins, pydantic would read every package's metadata, which takes 10 ms.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        from farm.cli.commands import app

        app(prog_name="farm")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except FarmError as error:
        tell(f"error: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        tell(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
        sys.exit(1)
    finally:
        gc.freeze()  # Or Python would take the graph apart, object by object, before it exits.
