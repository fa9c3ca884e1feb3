"""Keeps the secrets that a URL may hold out of messages."""

import re
from urllib.parse import unquote

_USER = re.compile(r"(?<=://)(\S*)@")
_QUERY = re.compile(r"\?(\S+)")
_SECRET = re.compile(r"://[^/]*:.*@|\?", re.DOTALL)


def has_credentials(url: str) -> bool:
    """A password, or a query. A bare name before an @ is a user's, or on Azure a container's."""
    return _SECRET.search(url) is not None


def without_credentials(text: str, location: str) -> str:
    """A driver's message may quote the URL, a URL of its own making, or the password alone."""
    if "://" not in location:
        return text
    secrets = [user.partition(":")[2] or user for user in _USER.findall(location)] + _QUERY.findall(location)
    text = _QUERY.sub("", _USER.sub("", text))
    for secret in filter(None, secrets):
        text = text.replace(secret, "***").replace(unquote(secret), "***")
    return text
