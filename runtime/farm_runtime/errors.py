"""The errors that reach users. Each message says what, where and what to do."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class FarmError(Exception):
    """Something went wrong, and the message is all that a user needs."""


class UsageError(FarmError):
    """A bad command line, manifest, model, dim or bundle."""


class InputError(UsageError, ValueError):
    """The arrays given to a bundle do not fit it."""


@contextlib.contextmanager
def needing_extra(what: str) -> Iterator[None]:
    """Goes around the import of onnx or onnxruntime, which the runtime alone does not install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise FarmError(
            f'{what} needs {error.name}, which the runtime\'s extra "fallback" installs:'
            ' pip install "compile-farm-runtime[fallback]"'
        ) from None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest choice, or else the choices."""
    by_lower = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f'; did you mean "{by_lower[nearest[0]]}"?'
    listed = sorted(by_lower.values())
    if not listed:
        return "; there are none"
    return f"; choose from {', '.join(listed[:20])}{', ...' if len(listed) > 20 else ''}"
