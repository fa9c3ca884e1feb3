"""Puts a module's refusal of a call into the model's own words."""

import json
import re
from collections.abc import Sequence

from farm_runtime.bundle.calls import FAULT
from farm_runtime.bundle.files import BundleFiles
from farm_runtime.bundle.format import CLUSTERS, Variant, file_in
from farm_runtime.engines.iree_module import Context
from farm_runtime.errors import FarmError, InputError
from farm_runtime.serving.resources import first_line

RUNTIME_ERRORS = (RuntimeError, ValueError, IndexError)
_REFUSAL = re.compile(r"(?:FAILED_PRECONDITION|INVALID_ARGUMENT|OUT_OF_RANGE); (.*)")
_OF_A_NODE = re.compile(r"n(\d+) (\w+): (.*)")
_OUT_OF_RANGE = re.compile(r"the (.+) is out of range")


def explained(
    error: Exception, context: Context, files: BundleFiles, variant: Variant, step: int | None = None
) -> FarmError:
    """Compiled code asserts only what its inputs must satisfy. `step` is given if its piece was called alone."""
    line = first_line(error)
    if not (refusal := _REFUSAL.search(line)):
        return FarmError(f"the compiled code failed: {line}")
    reason = refusal[1].rstrip("; ")
    if not (found := _OF_A_NODE.fullmatch(reason)) or not (fault := context.numbers(FAULT)):
        return InputError(f"the compiled code refused these inputs: {reason}")
    step, (place, op, rule) = fault[0] if step is None else step, found.groups()
    name = _name_of(files, variant, step, int(place))
    node = f'node "{name}"' if name else f"a {op} node"
    if "OUT_OF_RANGE" in line and (element := _OUT_OF_RANGE.fullmatch(rule)):
        return InputError(_out_of_range(variant, step, node, element[1], fault[1:]))
    return InputError(f"{node} cannot take these inputs: {op}: {rule}")


def _out_of_range(variant: Variant, step: int, node: str, what: str, fault: Sequence[int]) -> str:
    (place, element, least, limit), program = fault, variant.program
    value = dict(enumerate(program.steps[step].inputs)).get(place)  # A weight's place is past the inputs.
    ports = [port for port in program.inputs if port.value == value]
    source = f'input "{ports[0].name}"' if ports else "the call"
    table = f" for its table of {limit}" if what == "index" else ""
    return f"{source} gives {node} the {what} {element}, which is out of range{table}: expected {least} to {limit - 1}"


def _name_of(files: BundleFiles, variant: Variant, step: int, place: int) -> str | None:
    """A refusal is not lost for want of a name."""
    try:
        maps = json.loads(file_in(files.path, CLUSTERS).read_bytes())["variants"]
        groups = (group for each in maps if each["variant"] == str(variant) for group in each["groups"])
        own = (group for group in groups if group["cluster"] == step and place in group["places"])
        return next((str(group["nodes"][group["places"].index(place)][0]) for group in own), None)
    except (OSError, FarmError, ValueError, LookupError, TypeError):
        return None
