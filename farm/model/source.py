"""Where a model's files are: in a folder, or on the Hugging Face Hub."""

import os
import posixpath
from dataclasses import dataclass
from pathlib import Path

from farm_runtime.errors import UsageError

HUB = "hf://"


@dataclass(frozen=True)
class Source:
    name: str
    """As the user gave it."""
    path: Path

    @classmethod
    def find(cls, name: str) -> "Source":
        path = _download(name) if name.startswith(HUB) else Path(name)
        if not path.is_file():
            raise UsageError(f"{name}: there is no such model file")
        return cls(name, path)

    def data_file(self, location: str) -> Path:
        """A file of external data, which must be in the model's folder."""
        relative = posixpath.normpath(location.replace("\\", "/"))
        outside = f'{self.name}: its external data "{location}" is outside the model\'s folder'
        if posixpath.isabs(relative) or relative.split("/")[0] == ".." or "\0" in relative:
            raise UsageError(outside)
        if self.name.startswith(HUB):
            return _download(posixpath.join(posixpath.dirname(self.name), relative))
        path = Path(os.path.realpath(self.path.parent / relative))
        # A model that is itself a link, as in the Hub's cache, has its data beside its target.
        if not path.is_relative_to(self.path.parent.resolve()) and path.parent != self.path.resolve().parent:
            raise UsageError(outside)
        if not path.is_file():
            raise UsageError(
                f'{self.name}: its external data "{location}" is missing from {self.path.parent}'
            )
        return path


def _download(url: str) -> Path:
    from huggingface_hub import hf_hub_download

    owner, _, rest = url.removeprefix(HUB).partition("/")
    repository, _, file = rest.partition("/")
    repository, _, revision = repository.partition("@")
    try:
        return Path(hf_hub_download(f"{owner}/{repository}", file, revision=revision or None))
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise UsageError(f"{url}: cannot download it: {cause}") from error
