"""Decides, over all the uses of one outline, whose constants go into the code."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

import onnx_ir as ir

from passes.graph.withheld import Withheld
from passes.shards.constant_roles import ConstantRole
from passes.shards.encoding import tensor_data

Baked = dict[int, bytes | tuple[bytes, ...]]
"""The data of each baked slot."""


def bake(
    roles: list[ConstantRole], uses: Sequence[Sequence[ir.TensorProtocol]]
) -> Iterator[tuple[Baked, list[int]]]:
    """Sorts uses, each given as its slots' tensors, into shards: what is baked, and which uses share it."""
    deciding = [i for i, role in enumerate(roles) if role is ConstantRole.DECIDING]
    scalars = [i for i, role in enumerate(roles) if role is ConstantRole.SCALAR]
    alike: dict[tuple[bytes | tuple[bytes, ...], ...], list[int]] = {}
    for use, tensors in enumerate(uses):
        alike.setdefault(tuple(tensor_data(tensors[i]) for i in deciding), []).append(use)
    for data, members in alike.items():
        values = {use: {i: _likeness(uses[use][i]) for i in scalars} for use in members}
        for agreed, sharing in _vote(values, scalars):
            # Each is read, so that the owner of a withheld one knows that its value is in the code.
            read = {i: tensor_data(uses[use][i]) for use in sharing for i in agreed}
            yield {**dict(zip(deciding, data, strict=True)), **read}, sharing


def _likeness(tensor: ir.TensorProtocol) -> Hashable:
    return tensor.likeness() if isinstance(tensor, Withheld) else tensor_data(tensor)


def _vote(values: dict[int, dict[int, Hashable]], slots: list[int]) -> Iterator[tuple[list[int], list[int]]]:
    """If most uses agree on their scalars, they keep one shard and the odd ones vote again.

    So an edit to one layer's epsilon leaves the other layers' digests alone.
    """
    voters = list(values)
    while voters:
        winners = {i: Counter(values[use][i] for use in voters).most_common(1)[0] for i in slots}
        majority = {i: data for i, (data, votes) in winners.items() if 2 * votes > len(voters)}
        agreeing = [use for use in voters if majority.items() <= values[use].items()]
        if 2 * len(agreeing) <= len(voters):
            yield [i for i, (_, votes) in winners.items() if votes == len(voters)], voters
            return
        yield list(majority), agreeing
        voters = sorted(set(voters).difference(agreeing))
        slots = list(majority)
