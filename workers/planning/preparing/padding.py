"""Finds the axes that run along a padding mask, and makes the outputs hold zeros at padded positions."""

import numpy as np
import onnx_ir as ir

from farm_runtime.bundle.padding import Axes, Padding
from farm_runtime.errors import UsageError, did_you_mean
from passes.graph.names import NamePool
from passes.needs.agreements import are_over, equalities
from passes.shapes import Expr, ShapeAnalysis, Unknown
from workers.planning.protocol.given import JobBrief


def zero_padding(model: ir.Model, job: JobBrief) -> Padding:
    """Before any dim is bound, since a length of 384 could not be told from a width of 384."""
    graph, finder = model.graph, _AxisFinder(model, job)
    padding = finder.padding()
    zeroing = _Zeroing(graph, finder.mask)
    for value in dict.fromkeys(graph.outputs):
        if (axes := padding.outputs[value.name or ""]).tokens:
            zeroing.replace(value, axes, len(finder.dims(value)), finder.dtype(value))
    return padding


def once_bound(padding: Padding, graph: ir.Graph) -> Padding:
    """Code for one size takes no other."""
    trims, splits = padding.trims, padding.splits
    for value in graph.inputs:
        if (axes := padding.inputs.get(value.name or "")) and value.shape is not None:
            trims &= not any(map(value.shape.is_static, axes.tokens))
            splits &= axes.batch is None or not value.shape.is_static(axes.batch)
    return padding.model_copy(update={"trims": trims, "splits": splits})


class _AxisFinder:
    """Goes by the sizes that the model needs to be equal, so the dims' names may differ or be missing."""

    def __init__(self, model: ir.Model, job: JobBrief) -> None:
        graph, name = model.graph, job.padding or ""
        self._head = f'{job.where()}: job "{job.name}" cannot use "{name}" as its padding'.removeprefix(": ")
        self._inputs = {value.name or "": value for value in graph.inputs}
        if name not in self._inputs:
            raise self._refusal(f"the model has no such input{did_you_mean(name, self._inputs)}")
        self.mask, self._graph, self._shapes = self._inputs[name], graph, ShapeAnalysis(model)
        if self.mask.shape is None or len(self.mask.shape) != 2 or self.mask.dtype == ir.DataType.STRING:
            raise self._refusal(
                f"a mask has a number for each token of each row, and this is {self.mask.type}"
                f" {self.mask.shape or 'of no declared shape'}"
            )
        self._fed = frozenset(graph.inputs)
        self._equal = equalities(graph, self._shapes, self._fed)
        self._rows, self._length = self.dims(self.mask)
        if self._length.constant is not None:
            raise self._refusal(
                f"the model takes only a length of {self._length}; export it with a dynamic one"
            )

    def padding(self) -> Padding:
        tensors = (v for v in self._fed if isinstance(v.type, ir.TensorType) and v.shape is not None)
        found = {value.name or "": self._axes(value) for value in tensors}
        inputs = {name: axes for name, axes in sorted(found.items()) if axes != Axes(batch=None, tokens=())}
        if sum(bool(axes.tokens) for axes in inputs.values()) < 2:
            raise self._refusal(
                'no other input is known to be as long; if one is, give their dims one name under "shapes"'
            )
        outputs = {value.name or "": self._axes(value) for value in self._graph.outputs}
        for name, axes in outputs.items():
            if axes.tokens and (axes.batch is None or name in self._inputs):
                cause = "is also an input" if name in self._inputs else "has tokens, but no axis for the rows"
                raise self._refusal(f'output "{name}" {cause}')
        splits = all(axes.batch is not None for axes in outputs.values()) and self._rows.constant is None
        return Padding(mask=self.mask.name or "", inputs=inputs, outputs=outputs, trims=True, splits=splits)

    def dtype(self, value: ir.Value) -> ir.DataType:
        if isinstance(dtype := self._shapes.dtype(value), Unknown):
            raise self._refusal(f'the type of output "{value.name}" is unknown')
        return dtype

    def dims(self, value: ir.Value) -> list[Expr]:
        """Where inference cannot tell an output's size, the model's own word for it is taken."""
        shape, declared = self._shapes.shape(value), [self._meant(dim) for dim in value.shape or ()]
        dims = declared if isinstance(shape, Unknown) else list(shape)
        if len(declared) == len(dims):
            pairs = zip(dims, declared, strict=True)
            dims = [own if own and are_over([own], self._fed) else said for own, said in pairs]
        known = [dim.substitute(self._equal) for dim in dims if dim and are_over([dim], self._fed)]
        if len(known) < len(dims) or (isinstance(shape, Unknown) and value.shape is None):
            raise self._refusal(f'the shape of output "{value.name}" cannot be told from those of the inputs')
        return known

    def _meant(self, dim: int | ir.SymbolicDim) -> Expr | None:
        if isinstance(dim, int):
            return Expr.of(dim) if dim >= 0 else None
        for value in self._graph.inputs if dim.value else ():
            if dim in (names := list(value.shape or ())) and not isinstance(
                shape := self._shapes.shape(value), Unknown
            ):
                return shape[names.index(dim)]
        return None

    def _axes(self, value: ir.Value) -> Axes:
        dims, ours = self.dims(value), {*self._rows.symbols(), *self._length.symbols()}
        tokens = tuple(axis for axis, dim in enumerate(dims) if dim == self._length)
        # A fixed number of rows is known only by its usual place.
        places = range(len(dims) if self._rows.constant is None else min(len(dims), 1))
        rows = [axis for axis in places if dims[axis] == self._rows]
        for axis, dim in enumerate(dims):
            if not ours.isdisjoint(dim.symbols()) and [*rows[:1], *tokens].count(axis) != 1:
                raise self._refusal(
                    f'the mask is [{self._rows}, {self._length}], and "{value.name}" is'
                    f" [{', '.join(map(str, dims))}], which cannot be cut into rows and tokens"
                )
        return Axes(batch=rows[0] if rows else None, tokens=tokens)

    def _refusal(self, cause: str) -> UsageError:
        return UsageError(f"{self._head}: {cause}")


class _Zeroing:
    """In the graph, so that exports and onnxruntime's fallback give the zeros too."""

    def __init__(self, graph: ir.Graph, mask: ir.Value) -> None:
        self._graph, self._mask = graph, mask
        self._names, self._node_names = NamePool.of_values(graph), NamePool.of_nodes(graph)

    def replace(self, output: ir.Value, axes: Axes, rank: int, dtype: ir.DataType) -> None:
        name, result = output.name, output
        output.name = self._names.take(f"{name}.padded")
        for axis in axes.tokens:
            real = self._add("Cast", self._mask, to=ir.DataType.BOOL)
            if axis < (axes.batch or 0):
                real = self._add("Transpose", real, perm=[1, 0])
            if others := [other for other in range(rank) if other not in (axes.batch, axis)]:
                real = self._add("Unsqueeze", real, self._constant(np.array(others, np.int64)))
            if dtype == ir.DataType.BOOL:  # onnxruntime has no Where for it.
                result = self._add("And", real, result)
            else:  # A product would keep a NaN.
                result = self._add("Where", real, result, self._constant(np.zeros((), dtype.numpy())))
        result.name, result.type, result.shape = name, output.type, output.shape
        for place, value in enumerate(self._graph.outputs):
            if value is output:
                self._graph.outputs[place] = result

    def _add(self, op: str, *inputs: ir.Value, **attributes: int | list[int]) -> ir.Value:
        result, name = ir.Value(name=self._names.take("padding")), self._node_names.take(f"padding/{op}")
        self._graph.append(ir.node(op, inputs, attributes, outputs=[result], name=name))
        return result

    def _constant(self, array: np.typing.ArrayLike) -> ir.Value:
        value = ir.val(self._names.take("padding"), const_value=ir.tensor(array))
        self._graph.register_initializer(value)
        return value
