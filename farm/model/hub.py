"""Files on the Hugging Face Hub, and in its local cache."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote, unquote

from farm_runtime.errors import UsageError

HUB = "hf://"
_TYPES = "models|datasets|spaces|kernels"
_URI = re.compile(
    rf"{HUB}(?!buckets/)(?:(?P<type>{_TYPES})/)?+(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>(?>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+)))?/(?P<file>.+)"
)
"""The grammar of `huggingface_hub.parse_hf_uri`, which the releases that transformers 4 needs do not have."""
_BLOB = re.compile(rf"(.*)/(?:(?:{_TYPES})--[^/]+/blobs|blobs/[0-9a-f]{{2}})/[0-9a-f]+")


@dataclass(frozen=True)
class HubFile:
    repository_type: str
    repository: str
    revision: str | None
    file: str

    @classmethod
    def parse(cls, uri: str) -> "HubFile | None":
        found = _URI.fullmatch(uri)
        if not found or {"", ".", ".."} & {*found["repository"].split("/"), *found["file"].split("/")}:
            return None
        kind, revision = (found["type"] or "models").removesuffix("s"), found["revision"]
        return cls(kind, found["repository"], revision and unquote(revision), found["file"])

    def download(self) -> tuple[Path, "HubFile"]:
        """Its path, and the same file at the commit that the revision stood for just now."""
        from huggingface_hub import hf_hub_download

        try:
            path = hf_hub_download(
                self.repository, self.file, repo_type=self.repository_type, revision=self.revision
            )
        except Exception as error:  # The Hub's client lets its HTTP library's errors through.
            cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
            raise UsageError(f"{self}: cannot download it: {cause}") from error
        # The cache keeps it at snapshots/COMMIT/FILE.
        return Path(path), replace(self, revision=Path(path).parents[self.file.count("/")].name)

    def __str__(self) -> str:
        kind = "" if self.repository_type == "model" else f"{self.repository_type}s/"
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"{HUB}{kind}{self.repository}{revision}/{self.file}"


def cache_holding(blob: Path) -> Path | None:
    """The Hub's cache in which this is a file's content: a repository's own, or one that several share."""
    found = _BLOB.fullmatch(str(blob))
    return Path(found[1] or "/") if found else None
