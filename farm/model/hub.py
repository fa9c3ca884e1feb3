"""Files on the Hugging Face Hub, and in its local cache."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from farm_runtime.errors import UsageError

HUB = "hf://"
HUB_FORMS = "hf://owner/repo, or hf://owner/repo/file"
CONFIG = "config.json"
_TYPES = "models|datasets|spaces|kernels"
_URI = re.compile(
    rf"{HUB}(?!buckets/)(?:(?P<type>{_TYPES})/)?+(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>(?>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+)))?(?:/(?P<file>.+)|/?)"
)
"""The grammar of `huggingface_hub.parse_hf_uri`, which the releases that transformers 4 needs do not have."""
_SECONDS_TO_LIST = 30
_COMMIT = re.compile("[0-9a-f]{40}")
_BLOB = re.compile(rf"(.*)/(?:(?:{_TYPES})--[^/]+/blobs|blobs/[0-9a-f]{{2}})/[0-9a-f]+")


@dataclass(frozen=True)
class HubFile:
    repository_type: str
    repository: str
    revision: str | None
    file: str
    """Empty for a whole repository, which is a checkpoint."""

    @classmethod
    def parse(cls, uri: str) -> "HubFile | None":
        found = _URI.fullmatch(uri)
        if not found or {"", ".", ".."} & {*f"{found['repository']}/{found['file'] or CONFIG}".split("/")}:
            return None
        kind, revision = (found["type"] or "models").removesuffix("s"), found["revision"]
        return cls(kind, found["repository"], revision and unquote(revision), found["file"] or "")

    def at_commit(self) -> "HubFile":
        """The same file at the commit that the revision stands for just now."""
        head = self._head()
        return replace(self, revision=head) if head else self.download()[1]

    def download(self) -> tuple[Path, "HubFile"]:
        """Its path, or a checkpoint's config's, and what `at_commit` gives."""
        import huggingface_hub as hub

        head = (
            self._head()
        )  # A download that gets no answer would take whatever its cache last knew by this name.
        try:
            # By the revision's name, so that the cache learns it for later use offline.
            path = Path(hub.hf_hub_download(self.repository, self.file or CONFIG, **self._place))
        except Exception as error:
            raise UsageError(f"{self}: cannot download it: {_cause(error)}") from error
        commit = path.parents[self.file.count("/")].name  # The cache keeps it at snapshots/COMMIT/FILE.
        if head not in (None, commit):
            return replace(self, revision=head).download()
        return path, replace(self, revision=commit)

    def listing(self) -> list[str] | None:
        """Of the repository's files at this commit. None if the Hub gives no answer."""
        import huggingface_hub as hub

        try:
            found = hub.repo_info(self.repository, timeout=_SECONDS_TO_LIST, **self._place)
        except Exception:
            return None
        return [each.rfilename for each in getattr(found, "siblings", None) or ()]

    @property
    def _place(self) -> dict[str, Any]:
        return {"repo_type": self.repository_type, "revision": self.revision}

    def _head(self) -> str | None:
        """None if the Hub may not be asked."""
        if _COMMIT.fullmatch(self.revision or ""):
            return self.revision
        import huggingface_hub as hub
        from huggingface_hub import constants  # It is no attribute of the package until it is imported.

        if constants.HF_HUB_OFFLINE:
            return None
        try:
            url = hub.hf_hub_url(self.repository, self.file or CONFIG, **self._place)
            if not _COMMIT.fullmatch(head := hub.get_hf_file_metadata(url).commit_hash or ""):
                raise ConnectionError(f"the answer from {url} names no commit")
        except Exception as error:  # The Hub's client lets its HTTP library's errors through.
            raise UsageError(f"{self}: cannot download it: {self._advice(error)}") from error
        return head

    def _advice(self, error: Exception) -> str:
        from huggingface_hub import errors

        log_in = "run `hf auth login` or set HF_TOKEN"
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            return f"the repository is gated; accept its terms on its page on the Hub, and then {log_in}"
        if isinstance(error, errors.RevisionNotFoundError):
            return f'the repository has no revision "{self.revision}"'
        if isinstance(error, errors.EntryNotFoundError):
            return (
                "the repository has no such file"
                if self.file
                else f"it has no {CONFIG}; name an .onnx file in it"
            )
        refused = f"there is no such repository, or it is private or gated; check its name, or {log_in}"
        if isinstance(error, errors.RepositoryNotFoundError):
            return refused
        offline = "to build a copy from the Hub's cache, name its commit or set HF_HUB_OFFLINE=1"
        return (
            f"{_cause(error)}; " + (f"perhaps {refused}. Or, " if status in (401, 403, 404) else "") + offline
        )

    def __str__(self) -> str:
        kind = "" if self.repository_type == "model" else f"{self.repository_type}s/"
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        return f"{HUB}{kind}{self.repository}{revision}/{self.file}".removesuffix("/")


def _cause(error: Exception) -> str:
    return next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)


def cache_holding(blob: Path) -> Path | None:
    """The Hub's cache in which this is a file's content: a repository's own, or one that several share."""
    found = _BLOB.fullmatch(str(blob))
    return Path(found[1] or "/") if found else None
