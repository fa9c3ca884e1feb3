"""Giving each node its own copy of the shape arithmetic that it needs, in a normal form.

Exporters compute a size once and share it, so the first layer holds nodes that the others lack, and
sizes cross every cut. After this, a size is read from a tensor that the node has anyway.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import groupby

import onnx_ir as ir

from passes.folding.editor import Editor
from passes.graph.edges import operands
from passes.graph.search import sources_first
from passes.shapes import Expr, ShapeAnalysis, Symbol
from passes.symbolic.atoms import Atom, Term
from passes.symbolic.expr import extremum, product
from passes.symbolic.info import DT, Info
from passes.symbolic.naming import canonical_symbols

Place = tuple[ir.Value, int]  # a tensor and one of its axes


def settle_reshape(node: ir.Node, analysis: ShapeAnalysis, editor: Editor) -> None:
    """Gives a Reshape a constant target, if one is right for all sizes, 0 included."""
    if len(node.inputs) != 2 or node.inputs[0] is None or node.inputs[1] is None:
        return
    data, shape = analysis.info(node.inputs[0]).shape or (), analysis.info(node.outputs[0]).shape
    if shape is None or follows_from_data(node.inputs[1], analysis):
        return
    sizes = [dim.constant for dim in shape]
    literal_zero = 0 in sizes
    if literal_zero and (None in sizes or editor.opset < 14):
        return
    if all(dim.constant is not None or data[axis : axis + 1] == (dim,) for axis, dim in enumerate(shape)):
        target = [size or 0 for size in sizes]  # 0 copies the dim at the same position
    elif sizes.count(None) == 1:  # beside a copied dim, -1 would be 0/0 for an empty tensor
        target = [size or -1 for size in sizes]
    else:
        return
    if (
        -1 in target
        and node.graph is editor.main
        and (gap := product(data) - product(shape)).constant is None
    ):
        analysis.limits.setdefault((gap, 0), node)  # The -1 would take sizes that the old target refused.
    current = node.inputs[1]
    if current.producer() is not None or analysis.info(current).integers() != tuple(map(Expr.of, target)):
        node.replace_input_with(1, editor.constant(node, target))
    node.attributes.pop("allowzero", None)
    if literal_zero:
        node.attributes.add(ir.AttrInt64("allowzero", 1))


def follows_from_data(operand: ir.Value, analysis: ShapeAnalysis) -> bool:
    """Whether the elements of an input decide it. A call may then give a bad one, which its node must refuse."""

    def is_open(value: ir.Value) -> bool:
        return analysis.info(value).integers() is None

    def sources(value: ir.Value) -> list[ir.Value]:
        return operands(maker) if is_open(value) and (maker := value.producer()) else []

    return any(each.is_graph_input() and is_open(each) for each in sources_first([operand], sources))


def spell_out_stretches(node: ir.Node, analysis: ShapeAnalysis, editor: Editor) -> None:
    """Repeats a slice such as `x[-1:]` where it meets `x`. Compiled code cannot broadcast a dim that may be 0."""
    if editor.opset < 15:
        return
    shapes = [analysis.info(value).shape or () if value else () for value in node.inputs]
    dynamic = [
        (place, axis, shape[axis])
        for place, shape in enumerate(shapes)
        for axis in range(-len(shape), 0)
        if shape[axis].constant is None
    ]
    # A Sum may have thousands of operands, so they are not compared in pairs.
    first_with = {(axis, dim): place for place, axis, dim in reversed(dynamic)}
    dims_on = Counter(axis for axis, _ in first_with)
    sliced_from = {
        (axis, dim): other
        for (axis, length), other in first_with.items()
        if dims_on[axis] > 1 and (dim := extremum("min", [length, 1])) != length
    }
    for place, axis, dim in dynamic:
        if (axis, dim) in sliced_from:
            other = sliced_from[axis, dim]
            at = axis + len(shapes[other])
            size = editor.add(node, "Shape", [node.inputs[other]], start=at, end=at + 1)
            zeros = editor.add(node, "ConstantOfShape", [size], value=ir.tensor([0], DT.INT64))
            node.replace_input_with(place, editor.add(node, "Gather", [node.inputs[place], zeros], axis=axis))


def rebuild_operands(node: ir.Node, analysis: ShapeAnalysis, editor: Editor) -> None:
    """Replaces each operand that is an expression of unbound dims."""
    infos = [(index, analysis.info(value)) for index, value in enumerate(node.inputs) if value is not None]
    if node.op_type == "Expand" and not node.domain and len(infos) == 2:
        infos[1] = (1, _naming_doubtful_dims(infos[1][1], infos[0][1]))
    symbolic = [(index, info) for index, info in infos if info.elements and is_symbolic(info)]
    if not symbolic or editor.opset < 7:
        return
    places: dict[Expr, Place] = {}
    for index, info in infos:
        for axis, dim in enumerate(info.shape or ()):
            if dim.constant is None and (value := node.inputs[index]) is not None:
                places.setdefault(dim, (value, axis))
    wanted = [element for _, info in symbolic for element in info.integers() or ()]
    # Terms are ordered by name, so the names must not be the model's.
    renamed = canonical_symbols([*places, *wanted])
    builder = _ExprBuilder(node, editor, {dim.substitute(renamed): place for dim, place in places.items()})
    for index, info in symbolic:
        elements = [element.substitute(renamed) for element in info.integers() or ()]
        if all(builder.can_build(element) for element in elements):
            node.replace_input_with(index, builder.tensor(elements, info))


def _naming_doubtful_dims(target: Info, data: Info) -> Info:
    """An Expand's target, with each 1 that stands for a data-dependent dim replaced by that dim.

    Such a dim can be 0 with no guard foreseeing it, and compilers take a 1 to mean that it is at least 1.
    """
    if (sizes := target.integers()) is None or data.shape is None:
        return target
    named = list(sizes)
    for place, dim in zip(reversed(range(len(named))), reversed(data.shape), strict=False):
        sources = [symbol.source for symbol in dim.symbols()]
        if named[place].is_constant(1) and any(each is not None and each.producer() for each in sources):
            named[place] = dim
    return replace(target, elements=tuple(named))


def is_symbolic(info: Info) -> bool:
    return any(element.constant is None for element in info.integers() or ())


class _ExprBuilder:
    """Emits expressions, as int64 tensors of one element, just ahead of one node."""

    def __init__(self, node: ir.Node, editor: Editor, places: dict[Expr, Place]) -> None:
        self._node = node
        self._editor = editor
        self._places = places
        self._built: dict[Expr, ir.Value] = {}
        self._shapes: dict[ir.Value, ir.Value] = {}

    def can_build(self, expr: Expr) -> bool:
        atoms = (atom for monomial, _ in expr.terms for atom in monomial)
        return expr in self._places or all(map(self._can_build_atom, atoms))

    def tensor(self, elements: Sequence[Expr], like: Info) -> ir.Value:
        parts: list[ir.Value] = []
        for are_numbers, grouped in groupby(elements, lambda element: element.constant is not None):
            run = list(grouped)
            parts += [self._numbers(*(e.constant or 0 for e in run))] if are_numbers else map(self._expr, run)
        value = parts[0] if len(parts) == 1 else self._op("Concat", *parts, axis=0)
        shape = like.static_shape() or ()
        if not shape:
            value = self._op("Squeeze", value, *([self._numbers(0)] if self._editor.opset >= 13 else []))
        elif len(shape) > 1:
            value = self._op("Reshape", value, self._numbers(*shape))
        return value if like.dtype == DT.INT64 else self._op("Cast", value, to=int(like.dtype or 0))

    def _can_build_atom(self, atom: Atom) -> bool:
        if Expr.of(atom) in self._places:
            return True
        if not isinstance(atom, Symbol):  # Min and Max take integers since opset 12
            return self._editor.opset >= 12 and all(map(self.can_build, atom.args))
        source = atom.source
        if source is None or atom.kind != "shape":
            return False
        return source.graph is self._editor.main or source.graph is self._node.graph

    def _op(self, op: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        return self._editor.add(self._node, op, inputs, **attributes)

    def _numbers(self, *numbers: int) -> ir.Value:
        return self._editor.constant(self._node, numbers)

    def _expr(self, expr: Expr) -> ir.Value:
        if expr not in self._built:
            if expr.constant is not None:
                value = self._numbers(expr.constant)
            elif expr in self._places:
                value = self._dim(*self._places[expr])
            elif (atom := expr.atom()) is not None:
                value = self._atom(atom)
            else:
                value = reduce(lambda a, b: self._op("Add", a, b), map(self._term, expr.terms))
            self._built[expr] = value
        return self._built[expr]

    def _term(self, term: Term) -> ir.Value:
        monomial, factor = term
        whole = product(map(Expr.of, monomial))
        factors = [whole] if whole in self._places else [Expr.of(atom) for atom in monomial]
        if factor != 1 or not monomial:
            factors.append(Expr.of(factor))
        return reduce(lambda a, b: self._op("Mul", a, b), map(self._expr, factors))

    def _atom(self, atom: Atom) -> ir.Value:
        if isinstance(atom, Symbol):
            assert atom.source is not None
            return self._dim(atom.source, atom.index)
        args = [self._expr(arg) for arg in atom.args]
        if atom.op == "broadcast":
            return self._op("Mul", self._op("Max", *args), self._op("Min", *args, self._numbers(1)))
        if atom.op != "//":
            return self._op(atom.op.title(), *args)
        top, bottom = args
        if not all(arg.is_known_nonnegative() for arg in atom.args):  # Div rounds toward zero
            top = self._op("Sub", top, self._op("Mod", top, bottom))
        return self._op("Div", top, bottom)

    def _dim(self, tensor: ir.Value, axis: int) -> ir.Value:
        if self._editor.opset >= 15:
            return self._op("Shape", tensor, start=axis, end=axis + 1)
        if tensor not in self._shapes:
            self._shapes[tensor] = self._op("Shape", tensor)
        return self._op("Gather", self._shapes[tensor], self._numbers(axis))
