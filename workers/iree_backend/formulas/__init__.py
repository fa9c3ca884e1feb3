"""Elementwise ops and reductions that the farm lowers itself, because IREE's lowering is wrong for some values.

`write_formulas` leaves a marker in a node's place, and `with_formulas` puts the code there after the import.
"""

import json
import re

import onnx
import onnx_ir as ir

from passes.folding.editor import Editor
from passes.shapes import ShapeAnalysis
from workers.iree_backend.formulas import loops, nodes
from workers.iree_backend.formulas.elementwise import FORMULAS
from workers.iree_backend.formulas.scalars import Block
from workers.iree_backend.rewrites.reductions import reduced_axes
from workers.iree_backend.rewrites.site import Site

_KEY = "farm.formulas"
_MARKER = re.compile(
    r'(?P<result>%\w+) = torch\.operator "\w+\.Formula(?P<number>\d+)"\((?P<operands>[^)]*)\)'
    r" : \((?P<takes>[^)]*)\) -> (?P<gives>\S+)"
)
_TORCH_TYPE = re.compile(r"!torch\.(?:none|vtensor<[^>]*>)")
# IREE works these out on the host when their operands are sizes, and shapes depend on that.
_ON_SIZES = frozenset({"Add", "Cast", "Div", "Equal", "Mul", "Sub", "Where", "ReduceProd"})


def write_formulas(model: ir.Model, shapes: ShapeAnalysis, *, has_doubles: bool) -> None:
    """The last change to a model: its values keep the types that are written on them, but no analysis follows."""
    editor = Editor(model)
    sites = (Site(node, shapes, editor, has_doubles) for node in model.graph.all_nodes())
    chosen = list(filter(_needs_formula, sites))
    model.metadata_props[_KEY] = json.dumps([_code(site, number) for number, site in enumerate(chosen)])
    for number, site in enumerate(chosen):
        site.node.op_type = f"Formula{number}"
        site.node.attributes.clear()


def with_formulas(module: str, model: onnx.ModelProto) -> str:
    """`module` is the MLIR that `model` was imported as."""
    codes = json.loads(next((entry.value for entry in model.metadata_props if entry.key == _KEY), "[]"))

    def spliced(marker: re.Match[str]) -> str:
        operands = zip(marker["operands"].split(", "), _TORCH_TYPE.findall(marker["takes"]), strict=True)
        names = {f"${place}": f"{name} : {kind}" for place, (name, kind) in enumerate(operands)}
        names |= {"$result": marker["result"], "$type": marker["gives"]}
        return re.sub(r"\$\w+", lambda name: names[name[0]], codes[int(marker["number"])])

    return _MARKER.sub(spliced, module)


def _needs_formula(site: Site) -> bool:
    node = site.node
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


def _code(site: Site, number: int) -> str:
    """With `$0`, `$1`... for the typed operands, and `$result` and `$type` for the result."""
    node = site.node
    block = Block(f"f{number}", 'loc("{}")'.format(re.sub(r"\W", "_", node.name or "")))

    def operand(place: int) -> loops.Tensor:
        dtype, dims = site.dtype(site[place]), site.dims(site[place])
        name = block.add(f"torch_c.to_builtin_tensor ${place} -> {loops.tensor_type(dims, dtype)}")
        return loops.measured(block, name, dtype, dims)

    if node.op_type in nodes.FOLDS:
        result = nodes.reduction(block, site, operand(0))
    else:
        operands = [None if value is None else operand(place) for place, value in enumerate(node.inputs)]
        result = nodes.elementwise(block, site, operands)
    name, declared = result.name, loops.tensor_type(site.dims(node.outputs[0]), result.dtype)
    if declared != result.type:
        name = block.add(f"tensor.cast {name} : {result.type} to {declared}")
    return "\n".join([*block.lines, f"$result = torch_c.from_builtin_tensor {name} : {declared} -> $type"])
