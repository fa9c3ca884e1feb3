"""A target with nothing left to look up, so that it means the same on every machine."""

import re
from typing import Annotated

from pydantic import StringConstraints

from farm_runtime.records import Record

_OTHER_NAMES = {
    "host": ("native", "cpu"),
    "x86-64": ("amd64", "x64"),
    "aarch64": ("arm64",),
    "cuda-sm_70": ("v100",),
    "cuda-sm_75": ("t4",),
    "cuda-sm_80": ("a100",),
    "cuda-sm_86": ("a10",),
    "cuda-sm_89": ("l4", "l40", "l40s"),
    "cuda-sm_90": ("h100", "h200"),
    "cuda-sm_100": ("b200",),
    "hip-gfx942": ("mi300x",),
}
SYNONYMS = {other: name for name, others in _OTHER_NAMES.items() for other in others}


class Target(Record):
    name: str
    """Its listed spelling. A label only: it is in no key."""
    driver: Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9-]{0,31}$")]
    """The IREE runtime driver that runs the code: local-task, cuda, hip or vulkan."""
    flags: tuple[str, ...]
    """The compiler flags that choose the device. They never hold the word "host"."""
    architecture: str = ""
    """For a CPU: x86_64, aarch64 and so on."""
    cpu: str = ""
    features: tuple[str, ...] = ()
    """The CPU features that the code may use, by LLVM's names."""

    @property
    def is_cpu(self) -> bool:
        return self.driver == "local-task"

    def goes_by(self, spelling: str) -> bool:
        """Whether a user who types `spelling` means this target: "SM80" means cuda-sm_80."""
        return _bare(spelling) == _bare(self.name)


def _bare(spelling: str) -> str:
    letters = re.sub(r"[-_:/\s]", "", spelling.lower())
    if letters in SYNONYMS:
        return _bare(SYNONYMS[letters])
    return re.sub(r"^(cuda(?=sm\d)|(hip|rocm)(?=gfx\d))", "", letters)
