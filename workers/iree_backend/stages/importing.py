"""Makes one module of a lowered graph and of the code that the farm wrote for it. Its weights are named parameters.

IREE's importer turns each node into an op. The body of each generated function then takes the place of its marker.
"""

from collections.abc import Sequence

import numpy as np
import onnx
from iree.compiler import ir as mlir
from iree.compiler.extras import onnx_importer
from iree.compiler.passmanager import PassManager

from farm_runtime.bundle.parameters import SCOPE, parameter_key
from workers.iree_backend.mlir.contexts import new_context
from workers.iree_backend.mlir.dispatch import executable
from workers.iree_backend.mlir.procedure import EXECUTABLE
from workers.iree_backend.stages.generating import MARKER
from workers.iree_backend.ways.generated import NodeCode


class _InlineConstants(onnx_importer.ContextCache):  # type: ignore[misc]
    """The stock importer makes resource blobs, which the compiler's folders do not look into."""

    def tensor_proto_to_attr(self, tensor: onnx.TensorProto) -> mlir.Attribute:
        array = onnx.numpy_helper.to_array(tensor)
        tensor_type = self.tensor_proto_to_builtin_type(tensor)
        bits = array if array.dtype == np.bool_ else array.view(f"u{array.itemsize}")
        return mlir.DenseElementsAttr.get(np.ascontiguousarray(bits), type=tensor_type)


def import_shard(model: onnx.ModelProto, inputs: int, codes: Sequence[NodeCode], kernels: str) -> str:
    """`model` is fully annotated, and its inputs past the first `inputs` are parameters. `kernels` is an executable."""
    context = new_context("func", "stream", "torch", "torch_c", "util")
    model.graph.name = "main"
    info = onnx_importer.ModelInfo(model)
    module = info.create_module(context)
    onnx_importer.NodeImporter.define_function(
        info.main_graph, module.operation, context_cache=_InlineConstants(context)
    ).import_all()
    main = module.body.operations[0].operation
    with context, mlir.Location.unknown():
        _load_parameters(module, inputs)
        if codes:
            _join(module, main, codes)
    parts = []
    for op in module.body:
        # The executables are most of the text, and nothing here looks into them, so they are never parsed.
        parts += _around_main(codes, kernels) if op.operation == main else []
        # Locations let a diagnostic name its node. Verifying is left to the compiler, whose message has them.
        parts.append(op.get_asm(enable_debug_info=True, use_local_scope=True, assume_verified=True))
    # With no location of its own, IREE would name the executables after the file that holds the text.
    return "\n".join(["module {", *parts, "} loc(unknown)\n"])


def _around_main(codes: Sequence[NodeCode], kernels: str) -> list[str]:
    parts = []
    if kernels:
        loading = "\n".join(code.loading for code in codes if code.loading)
        declarations = (code.declaration for code in codes if code.declaration)
        parts += [kernels, *declarations, f"util.initializer {{\n{loading}\nutil.return\n}}"]
    if routines := [routine for code in codes for routine in code.routines]:
        exports = (export for code in codes for export in code.exports)
        parts.append(executable(EXECUTABLE, exports, routines))
    return parts


def _join(module: mlir.Module, main: mlir.Operation, codes: Sequence[NodeCode]) -> None:
    if _nodes_of(main, "onnx.Loop", "onnx.Scan"):
        # The compiler's first pass copies a loop's body, and takes no generated code there. It does take a marker.
        for marker in _nodes_of(main, f"onnx.{MARKER}"):
            marker.attributes["name"] = mlir.StringAttr.get(MARKER)
        PassManager.parse("builtin.module(func.func(convert-torch-onnx-to-torch))").run(module.operation)
    written = mlir.Module.parse(
        "\n".join([*(code.function for code in codes), *(code.declaration for code in codes)])
    )
    functions = list(written.body)
    for marker in _nodes_of(main, f"onnx.{MARKER}", MARKER):
        _inline(functions[mlir.IntegerAttr(marker.attributes["torch.onnx.code"]).value], marker)


def _nodes_of(parent: mlir.Operation, *names: str) -> list[mlir.Operation]:
    """The imported nodes of these ops, at any depth."""
    found = []
    for op in (op for region in parent.regions for block in region for op in block):
        if op.operation.name == "torch.operator" and mlir.StringAttr(op.attributes["name"]).value in names:
            found.append(op.operation)
        found += _nodes_of(op, *names)
    return found


def _inline(function: mlir.Operation, marker: mlir.Operation) -> None:
    """The imported ops have torch's types, and the function has MLIR's own."""
    block = function.regions[0].blocks[0]
    *body, returning = block.operations
    given = (operand for operand in marker.operands if str(operand.type) != "!torch.none")
    with mlir.InsertionPoint(marker), marker.location:
        for argument, operand in zip(block.arguments, given, strict=False):
            argument.replace_all_uses_with(_converted("to", operand, argument.type))
        for op in body:
            op.move_before(marker)
        for result, made in zip(marker.results, returning.operands, strict=True):
            result.replace_all_uses_with(_converted("from", made, result.type))
    returning.erase()
    marker.erase()


def _converted(direction: str, value: mlir.Value, to: mlir.Type) -> mlir.Value:
    return mlir.Operation.create(f"torch_c.{direction}_builtin_tensor", [to], [value]).result


def _load_parameters(module: mlir.Module, inputs: int) -> None:
    main = module.body.operations[0]
    block = main.regions[0].blocks[0]
    for position in reversed(range(inputs, len(block.arguments))):
        argument = block.arguments[position]
        if any(True for _ in argument.uses):
            argument.replace_all_uses_with(_load_parameter(module, block, position - inputs, argument.type))
        block.erase_argument(position)
    results = mlir.FunctionType(main.attributes["function_type"].value).results
    signature = mlir.FunctionType.get([argument.type for argument in block.arguments], results)
    main.attributes["function_type"] = mlir.TypeAttr.get(signature)


def _load_parameter(module: mlir.Module, block: mlir.Block, index: int, torch_type: mlir.Type) -> mlir.Value:
    dims, _, element = str(torch_type).removeprefix("!torch.vtensor<[").removesuffix(">").rpartition("],")
    signless = element.removeprefix("s").removeprefix("u")
    tensor_type = mlir.Type.parse(f"tensor<{'x'.join([*filter(None, dims.split(',')), signless])}>")
    key = parameter_key(index)
    mlir.Operation.create(
        "util.global",
        attributes={
            "sym_name": mlir.StringAttr.get(key),
            "sym_visibility": mlir.StringAttr.get("private"),
            "type": mlir.TypeAttr.get(tensor_type),
            "initial_value": mlir.Attribute.parse(
                f'#stream.parameter.named<"{SCOPE}"::"{key}"> : {tensor_type}'
            ),
        },
        ip=mlir.InsertionPoint.at_block_begin(module.body),
    )
    with mlir.InsertionPoint.at_block_begin(block):
        name = {"global": mlir.FlatSymbolRefAttr.get(key)}
        loaded = mlir.Operation.create("util.global.load", [tensor_type], attributes=name)
        return _converted("from", loaded.result, torch_type)
