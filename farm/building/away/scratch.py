"""Where a job on a worker keeps its copies of weights. Nothing stays, however the job ends."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from workers.host.lifetime import guarded_folder

_PREFIX = "farm-job-"
_WORK = "work"


@contextlib.contextmanager
def scratch_of_job() -> Iterator[Path]:
    """A folder that only this user can enter."""
    with guarded_folder(_PREFIX) as folder:
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
        Path(folder, _WORK).mkdir()
        yield Path(folder, _WORK)


def sweep_scratch() -> None:
    """Removes what jobs left when their whole machine stopped. A living job's folder is locked, or still empty."""
    for work in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_WORK}"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            folder = os.open(work.parent, os.O_RDONLY | os.O_NOFOLLOW)
            held.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(folder).st_uid == os.geteuid():
                shutil.rmtree(work.parent)
