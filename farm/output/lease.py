"""Tells a living build's unfinished uploads from a killed one's, where there are no locks."""

import contextlib
import os
import re
import secrets
import threading
from pathlib import Path

from farm.stores.address import Address, StoreError

_RENEWAL_SECONDS = 300
_LAPSE_SECONDS = 3600
_BUILD = re.compile("[0-9a-f]{12}")


class Lease:
    """An object in `folder` that its build writes again and again, and removes at its end."""

    def __init__(self, folder: Address) -> None:
        self._folder, self.build = folder, secrets.token_hex(6)
        self.address = folder / self.build
        self._is_over = threading.Event()
        self._renewing = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> "Lease":
        self.renew()
        self._renewing.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._renewing.join()
        with contextlib.suppress(StoreError):
            self.address.remove()

    def renew(self) -> None:
        self.address.write(b"%s %d" % (_machine(), os.getpid()))

    def living_builds(self) -> set[str]:
        """Removes the leases of the others. Ages go by the store's own clock."""
        import psutil  # It takes 20 ms, which a build into a folder need not pay.

        leases = {build: found for build, found in self._folder.files().items() if _BUILD.fullmatch(build)}
        now, living = max((each.written or 0 for each in leases.values()), default=0), {self.build}
        for build in leases.keys() - living:
            machine, _, process = ((self._folder / build).read() or b"").rpartition(b" ")
            is_dead = machine == _machine() and process.isdigit() and not psutil.pid_exists(int(process))
            if is_dead or now - (leases[build].written or now) > _LAPSE_SECONDS:
                with contextlib.suppress(StoreError):
                    (self._folder / build).remove()
            else:
                living.add(build)
        return living

    def _keep_renewing(self) -> None:
        while not self._is_over.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(StoreError):
                self.renew()


def _machine() -> bytes:
    """The same only where a process's number means the same."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
    return b"%s %d" % (boot, Path("/proc/self/ns/pid").stat().st_ino)
