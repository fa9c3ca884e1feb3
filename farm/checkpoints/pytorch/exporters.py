"""The exporters that work from a model's `forward`: torch's own, and transformers', which patches more models."""

import copy
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from farm.checkpoints.pytorch.examples import Inputs, dynamic_dims
from farm.checkpoints.pytorch.network import Network


class _InOrder(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, network: Network, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.pooling, self._run, self._names = (
            network.model,
            network.pooling,
            network.forward,
            names,
        )

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(self._run(**dict(zip(self._names, tensors, strict=True))).values())


def by_torch(network: Network, example: Inputs, shapes: dict[str, Any]) -> ir.Model:
    module, inputs = _InOrder(network, list(example)).eval(), tuple(example.values())
    program = torch.onnx.export(
        module, inputs, dynamic_shapes=(tuple(shapes.values()),), optimize=False, verbose=False
    )
    return program.model  # type: ignore[no-any-return]


def by_transformers(network: Network, example: Inputs, shapes: dict[str, Any]) -> ir.Model:
    exporters = importlib.import_module("transformers.exporters.exporter_onnx")
    config = exporters.OnnxConfig(dynamic_shapes=shapes, optimize=False)
    return exporters.OnnxExporter().export_program(network, copy.deepcopy(example), config)[0]  # type: ignore[no-any-return]


def export_forward(
    exporter: Callable[[Network, Inputs, dict[str, Any]], ir.Model],
    network: Network,
    examples: Sequence[Inputs],
    outputs: Sequence[str],
) -> ir.Model:
    """Each weight is an initializer with the name and the content that it has in `network.weights()`."""
    dims = dynamic_dims(examples)
    shapes = {name: dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for name, axes in dims.items()}
    model = exporter(network, examples[0], shapes)
    _optimise_around(model, network.weights())
    _name_ends(model.graph, dims, outputs)
    ClearMetadataAndDocStringPass()(model)  # They hold the paths of this machine's files.
    model.metadata_props.clear()
    return model


def _optimise_around(model: ir.Model, names: Any) -> None:
    """The weights are inputs meanwhile, or the optimiser would fold some into others, and merge equal ones."""
    graph, inputs = model.graph, len(model.graph.inputs)
    hidden = {name: graph.initializers.pop(name) for name in list(graph.initializers) if name in names}
    tensors = {name: value.const_value for name, value in hidden.items()}
    for value in hidden.values():
        value.const_value = None
        graph.inputs.append(value)
    onnxscript.optimizer.optimize(model)
    while len(graph.inputs) > inputs:
        graph.inputs.pop()
    for name, value in hidden.items():
        if value.uses() or value.is_graph_output():
            value.const_value = tensors[name]
            graph.register_initializer(value)


def _name_ends(graph: ir.Graph, dims: dict[str, dict[int, str]], outputs: Sequence[str]) -> None:
    """An inner size may be a formula of torch's symbols, so only the ends keep their shapes."""
    wanted = {*dims, *outputs}
    for node in graph.all_nodes():
        for value in node.outputs:
            value.name = f"{value.name}_inner" if value.name in wanted else value.name
            value.shape = value.shape if value.is_graph_output() else None
    symbols: dict[object, str] = {}
    for value, (name, axes) in zip(graph.inputs, dims.items(), strict=True):
        value.name, sizes = name, list(value.shape or ())
        symbols |= {sizes[axis]: dim for axis, dim in axes.items()}
        value.shape = ir.Shape([axes.get(axis, size) for axis, size in enumerate(sizes)])
    for value, name in zip(graph.outputs, outputs, strict=True):
        value.name = name
        value.shape = value.shape and ir.Shape(
            [
                s if isinstance(s, int) else symbols.get(s, f"{name}_size_{n}")
                for n, s in enumerate(value.shape)
            ]
        )
