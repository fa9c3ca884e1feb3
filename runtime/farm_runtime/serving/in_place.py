"""A decoder's cache that is bound as an input and as an output at once, so that a call only appends to it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from farm_runtime.bundle.program import Program
from farm_runtime.engines.device import Device, DeviceTensor, address
from farm_runtime.engines.iree_module import LoadedModule


@dataclass(frozen=True)
class Caches:
    """Valid for as long as the binding holds the same memory under these names."""

    inputs: dict[str, DeviceTensor]
    outputs: frozenset[str]


def successions(program: Program, module: LoadedModule) -> dict[str, str]:
    """Each input whose memory the code can take for an output, by their names.

    A context takes all or none. So there are none if one is the model's own value, or is read twice.
    """
    inputs, outputs = (
        {port.value: port.name for port in ports} for ports in (program.inputs, program.outputs)
    )
    readers = Counter(value for step in program.steps for value in step.inputs)
    readers.update(port.value for port in program.outputs)
    pairs = [
        (step.inputs[past], step.outputs[present])
        for step in program.steps
        if step.piece
        for past, present in module.successions(step.piece)
    ]
    are_own = all(past in inputs and present in outputs for past, present in pairs)
    if not (are_own and all(readers[value] == 1 for pair in pairs for value in pair)):
        return {}
    return {inputs[past]: outputs[present] for past, present in pairs}


def bound_in_place(
    pairs: Mapping[str, str], device: Device, feeds: Mapping[str, Any], targets: Mapping[str, Any]
) -> Caches | None:
    if not all(_is_one_memory(feeds.get(past), targets.get(present)) for past, present in pairs.items()):
        return None
    spans = sorted((address(feeds[past]), feeds[past].nbytes) for past in pairs)
    if any(start + length > following for (start, length), (following, _) in pairwise(spans)):
        return None
    return Caches({past: device.borrow(feeds[past]) for past in pairs}, frozenset(pairs.values()))


def _is_one_memory(given: Any, target: Any) -> bool:
    return (
        type(given) is type(target) is np.ndarray
        and (address(given), given.shape, given.dtype) == (address(target), target.shape, target.dtype)
        and given.size > 0
        and given.flags.c_contiguous
        and target.flags.carray
    )
