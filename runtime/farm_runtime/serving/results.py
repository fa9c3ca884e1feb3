"""Makes a call's results the caller's own: nothing else reads or writes their memory."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from farm_runtime.engines.device import DeviceTensor, address

WORTH_SHARING = 1 << 18
"""Bytes. A smaller result is copied, and so never holds on to a larger allocation."""


def hand_over(results: list[Any], lent: Sequence[Any], given: Sequence[Any], *, stay: bool) -> list[Any]:
    """Compiled code copies the weights that it returns, but not what it was `lent`.

    `given` are the results that are simply inputs. With `stay`, a GPU's tensors are left there, and even a
    CPU's small ones are not copied.
    """
    shared = []
    for place, result in enumerate(results):
        if type(result) is not DeviceTensor:
            if given and isinstance(result, np.ndarray) and any(result is each for each in given):
                results[place] = result.copy()
        elif not result.device.is_cpu:
            results[place] = result if stay else result.copy()
        elif 0 not in result.shape and (
            stay or math.prod(result.shape) * result.dtype.itemsize >= WORTH_SHARING
        ):
            results[place] = result.shared()
            shared.append(place)
        else:
            results[place] = result.copy()
    if shared and (lent or len(shared) > 1):
        _part(results, shared, [each.shared() if type(each) is DeviceTensor else each for each in lent])
    return results


def _part(results: list[Any], shared: list[int], lent: list[Any]) -> None:
    """Copies a result that overlaps lent memory or another result, as a tensor and its reshaped self may."""
    taken = sorted((address(each), each.nbytes) for each in lent)
    reach = [0, *accumulate((start + length for start, length in taken), max)]
    earlier_end = 0
    for start, place in sorted((address(results[place]), place) for place in shared):
        end = start + results[place].nbytes
        if start < max(earlier_end, reach[bisect_left(taken, (end, 0))]):
            results[place] = results[place].copy()
        earlier_end = max(earlier_end, end)
