"""Reads which nodes an operation came from. The importer calls each node `n` and its place in the shard."""

import re

_LOCATED = re.compile(r'"n(\d+)')


def nodes_at(location: str) -> set[int]:
    """The places of the nodes that an MLIR location names."""
    return set(map(int, _LOCATED.findall(location)))
