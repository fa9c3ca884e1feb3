"""One small graph, with the values to try it on."""

import functools
import re
from dataclasses import dataclass, field

import numpy as np
import onnx

from tests.harness.building import parse

_OUTPUT = re.compile(r"\by\d?\b")
_OP = re.compile(r"= ([\w.]+)\s*[<(]")


@dataclass(eq=False)
class Case:
    """`nodes` is ONNX's text syntax. Its outputs are named y, y1, y2..., and the last op is the one on trial."""

    nodes: str
    feeds: dict
    """For each input an array, or a list of arrays: one for each run."""
    constants: dict = field(default_factory=dict)
    dynamic: bool = False
    """Whether the first input's dims above 1 are left open, and with them the equal dims of other inputs."""
    opset: int = 21
    exact: bool = False
    floor: float = 0.0
    """Errors are relative to the result, or to this if it is larger."""
    cancels: bool = False
    """Whether results are differences of larger terms, so that errors are relative to the largest result."""
    rounds: bool = False
    """Whether integer results are rounded floats, a few of which may fall on the other side of a tie."""
    open_inputs: int = 1
    """How many inputs count as the first."""
    opens_others: bool = True
    """If not, the other inputs keep all their dims, as a list of sizes must."""
    op: str = ""

    def __post_init__(self):
        self.op = self.op or _OP.findall(self.nodes)[-1].rpartition(".")[2]
        self.constants = {name: np.asarray(array) for name, array in self.constants.items()}
        listed = {name: each if isinstance(each, list) else [each] for name, each in self.feeds.items()}
        self.runs = [
            {name: np.asarray(arrays[run % len(arrays)]) for name, arrays in listed.items()}
            for run in range(max(map(len, listed.values())))
        ]
        self.outputs = sorted(set(_OUTPUT.findall(self.nodes)))

    def __str__(self):
        inputs = [f"{name}: {array.dtype}{list(array.shape)}" for name, array in self.runs[0].items()]
        inputs += [
            f"{name} = {array.dtype}{f'({array.tolist()})' if array.size <= 8 else list(array.shape)}"
            for name, array in self.constants.items()
        ]
        return f"{' '.join(self.nodes.split())}; {', '.join(inputs)}{'; dynamic' * self.dynamic}"

    @functools.cached_property
    def model(self):
        domains = {"com_microsoft": 1} if "com.microsoft" in self.nodes else {}
        model = parse(f"g () => ({', '.join(self.outputs)}) {{ {self.nodes} }}", self.opset, **domains)
        first = list(self.runs[0].values())[: self.open_inputs * self.dynamic]
        open_sizes = {size for array in first for size in array.shape if size > 1}
        for place, (name, array) in enumerate(self.runs[0].items()):
            may_open = self.opens_others or place < self.open_inputs
            dims = [f"d{size}" if may_open and size in open_sizes else size for size in array.shape]
            element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, element, dims))
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(array, name) for name, array in self.constants.items()
        )
        return model
