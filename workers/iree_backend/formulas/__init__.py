"""The ops that the farm lowers itself: formulas for single elements and reductions, and procedures for whole ops.

`write_formulas` leaves a marker in a node's place, and `with_formulas` puts the code there after the import.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import onnx
import onnx_ir as ir

from farm_runtime.bundle.target import Target
from farm_runtime.records import Record
from passes.folding.editor import Editor
from passes.shapes import ShapeAnalysis
from workers.iree_backend.formulas import narrow, nodes
from workers.iree_backend.formulas.elementwise import FORMULAS
from workers.iree_backend.formulas.procedures import procedure_for
from workers.iree_backend.formulas.procedures.writer import EXECUTABLE, Array, Writer
from workers.iree_backend.mlir import loops
from workers.iree_backend.mlir.scalars import Block
from workers.iree_backend.rewrites.reductions import reduced_axes
from workers.iree_backend.rewrites.site import AT_RUN_TIME, Site

_KEY = "farm.formulas"
_MARKER = re.compile(
    r'(?P<result>%\w+)(?::\d+)? = torch\.operator "\w+\.Formula(?P<number>\d+)"\((?P<operands>[^)]*)\)'
    r" : \((?P<takes>[^)]*)\) -> (?P<gives>\([^)]*\)|\S+)"
)
_TORCH_TYPE = re.compile(r"!torch\.(?:none|vtensor<[^>]*>)")
# IREE works these out on the host when their operands are sizes, and shapes depend on that.
_ON_SIZES = frozenset({"Add", "Cast", "Div", "Equal", "Mul", "Sub", "Where", "ReduceProd"})


class _Code(Record):
    text: str
    """With `$0`, `$1`... for the typed operands, and `$result0` and `$type0`... for the results."""
    exports: tuple[str, ...] = ()
    functions: tuple[str, ...] = ()


class _Written(Record):
    codes: tuple[_Code, ...] = ()


def write_formulas(model: ir.Model, shapes: ShapeAnalysis, target: Target) -> None:
    """The last change to a model: its values keep the types that are written on them, but no analysis follows."""
    editor = Editor(model)
    sites = [Site(node, shapes, editor, target.is_cpu) for node in model.graph.all_nodes()]
    chosen = [site for site in sites if procedure_for(site) or _needs_formula(site)]
    codes = tuple(_code(site, number, target) for number, site in enumerate(chosen))
    model.metadata_props[_KEY] = _Written(codes=codes).model_dump_json()
    for number, site in enumerate(chosen):
        site.node.domain, site.node.op_type = "", f"Formula{number}"
        site.node.attributes.clear()
    for value in (*model.graph.inputs, *(output for site in sites for output in site.node.outputs)):
        if value.dtype in narrow.NARROW:
            value.type = ir.TensorType(ir.DataType.UINT8)


def with_formulas(module: str, model: onnx.ModelProto) -> str:
    """`module` is the MLIR that `model` was imported as."""
    stored = next((entry.value for entry in model.metadata_props if entry.key == _KEY), "{}")
    codes = _Written.model_validate_json(stored).codes

    def spliced(marker: re.Match[str]) -> str:
        operands = zip(marker["operands"].split(", "), _TORCH_TYPE.findall(marker["takes"]), strict=True)
        names = {f"${place}": f"{name} : {kind}" for place, (name, kind) in enumerate(operands)}
        gives = _TORCH_TYPE.findall(marker["gives"])
        names |= {f"$type{place}": kind for place, kind in enumerate(gives)}
        names |= {f"$result{place}": f"%made{marker['result'][1:]}_{place}" for place in range(len(gives))}
        code = re.sub(r"\$\w+", lambda name: names[name[0]], codes[int(marker["number"])].text)
        # The marker's readers name its results as those of one op, so a cast that changes nothing joins them.
        results, types = ", ".join(names[f"$result{place}"] for place in range(len(gives))), ", ".join(gives)
        if len(gives) == 1:
            return code.replace(f"{results} =", f"{marker['result']} =")
        cast = f"builtin.unrealized_conversion_cast {results} : {types} to {types}"
        return f"{code}\n{marker['result']}:{len(gives)} = {cast}"

    module = _MARKER.sub(spliced, module)
    if functions := [function for code in codes for function in code.functions]:
        exports = (export for code in codes for export in code.exports)
        parts = [
            f"stream.executable private @{EXECUTABLE} {{",
            *exports,
            "builtin.module {",
            *functions,
            "}\n}",
        ]
        return module.replace("func.func @main", "\n".join([*parts, "func.func @main"]), 1)
    return module


def _needs_formula(site: Site) -> bool:
    node = site.node
    if AT_RUN_TIME in node.metadata_props:
        return True
    if node.domain or (node.op_type in _ON_SIZES and _works_on_sizes(site)):
        return False
    if node.op_type == "Clip" and node.attributes:  # Its form before opset 11.
        return False
    return bool(reduced_axes(site)) if node.op_type in nodes.FOLDS else node.op_type in FORMULAS


def _works_on_sizes(site: Site) -> bool:
    values = [value for value in (*site.node.inputs, *site.node.outputs) if value is not None]
    contents = [site.shapes.info(value).integers() for value in values]
    if None in contents:
        return False
    # IREE rounds a quotient of sizes down, and ONNX toward 0.
    signs_matter = site.node.op_type == "Div"
    return not signs_matter or all(size.is_known_nonnegative() for each in contents for size in each or ())


def _code(site: Site, number: int, target: Target) -> _Code:
    node = site.node
    block = Block(f"f{number}", 'loc("{}")'.format(re.sub(r"\W", "_", node.name or "")))

    def operand(place: int) -> loops.Tensor:
        dtype, dims = narrow.held_as(site.dtype(site[place])), site.dims(site[place])
        name = block.add(f"torch_c.to_builtin_tensor ${place} -> {loops.tensor_type(dims, dtype)}")
        return loops.measured(block, name, dtype, dims)

    def give(results: Sequence[loops.Tensor | Array]) -> str:
        for place, (result, output) in enumerate(zip(results, node.outputs, strict=True)):
            name, declared = result.name, loops.tensor_type(site.dims(output), result.dtype)
            if declared != result.type:
                name = block.add(f"tensor.cast {name} : {result.type} to {declared}")
            block.lines.append(
                f"$result{place} = torch_c.from_builtin_tensor {name} : {declared} -> $type{place}"
            )
        return "\n".join(block.lines)

    operands = [None if value is None else operand(place) for place, value in enumerate(node.inputs)]
    if AT_RUN_TIME in node.metadata_props:
        weight = operand(0)
        hidden = block.add(f"util.optimization_barrier {weight.name} : {weight.type}")
        return _Code(text=give([replace(weight, name=hidden)]))
    if procedure := procedure_for(site):
        writer = Writer(block, site, target.driver, operands)
        made = procedure(writer)
        text = give([made] if isinstance(made, Array) else made)
        return _Code(text=text, exports=tuple(writer.exports), functions=tuple(writer.functions))
    if node.op_type in nodes.FOLDS:
        return _Code(text=give([nodes.reduction(block, site, operand(0))]))
    return _Code(text=give([nodes.elementwise(block, site, operands)]))
