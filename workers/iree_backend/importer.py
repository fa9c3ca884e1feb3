"""Turns a shard into MLIR whose weights are named parameters."""

import io

import numpy as np
import onnx
from iree.compiler import ir as mlir
from iree.compiler.extras import onnx_importer
from iree.compiler.passmanager import PassManager

from farm_runtime.bundle.parameters import SCOPE, parameter_key
from workers.iree_backend.formulas import with_formulas
from workers.iree_backend.kernels.placing import with_kernels
from workers.iree_backend.mlir.contexts import new_context


class _InlineConstants(onnx_importer.ContextCache):  # type: ignore[misc]
    """The stock importer makes resource blobs, which the compiler's folders do not look into."""

    def tensor_proto_to_attr(self, tensor: onnx.TensorProto) -> mlir.Attribute:
        array = onnx.numpy_helper.to_array(tensor)
        tensor_type = self.tensor_proto_to_builtin_type(tensor)
        bits = array if array.dtype == np.bool_ else array.view(f"u{array.itemsize}")
        return mlir.DenseElementsAttr.get(np.ascontiguousarray(bits), type=tensor_type)


def import_shard(model: onnx.ModelProto, inputs: int) -> str:
    """MLIR for a fully annotated `model`, whose graph inputs past the first `inputs` are parameters."""
    context = new_context("func", "stream", "torch", "torch_c", "util")
    model.graph.name = "main"
    info = onnx_importer.ModelInfo(model)
    module = info.create_module(context)
    onnx_importer.NodeImporter.define_function(
        info.main_graph, module.operation, context_cache=_InlineConstants(context)
    ).import_all()
    with context, mlir.Location.unknown():
        _load_parameters(module, inputs)
    text = with_kernels(_printed(module), model)
    if '"onnx.Formula' in text and ('"onnx.Loop"' in text or '"onnx.Scan"' in text):
        text = _in_torch_ops(text, context)
    return with_formulas(text, model)


def _in_torch_ops(text: str, context: mlir.Context) -> str:
    """The compiler's first pass. It copies a loop's body, and takes no formula there, but does take a marker."""
    module = mlir.Module.parse(text.replace('"onnx.Formula', '"farm.Formula'), context)
    PassManager.parse("builtin.module(func.func(convert-torch-onnx-to-torch))", context).run(module.operation)
    return _printed(module)


def _printed(module: mlir.Module) -> str:
    text = io.StringIO()
    # Locations let a diagnostic name its node. Verifying is left to the compiler, whose message has them.
    module.operation.print(file=text, enable_debug_info=True, use_local_scope=True, assume_verified=True)
    return text.getvalue()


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
        return mlir.Operation.create("torch_c.from_builtin_tensor", [torch_type], [loaded.result]).result
