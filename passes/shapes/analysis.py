"""The questions that can be asked about a value."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from passes.ops import NodeView
from passes.shapes.inference import Inference
from passes.symbolic.answers import Facts, Unknown
from passes.symbolic.expr import Expr
from passes.symbolic.info import Info
from passes.symbolic.naming import canonical_symbols
from passes.symbolic.symbols import Limits, SymbolTable


class ShapeAnalysis:
    """Lazy, cached answers that hold in every run that succeeds. `given` overrides declared input types.

    A question raises ShapeError if it depends on a node that always runs and whose operands cannot fit.
    """

    def __init__(self, model: ir.Model, given: Mapping[ir.Value, Facts] | None = None) -> None:
        self._model = model
        self._given = dict(given or {})
        self.limits: Limits = {}
        """What the answers so far assume of sizes. A reset keeps it, since a pass may have acted on them."""
        self.least: dict[Expr, int] = {}
        """Sizes that some input dims are known to reach. Reset after changing it."""
        self.reset()

    def reset(self) -> None:
        """Forgets every answer. Needed when a node or an input has changed, not when nodes were added."""
        graph = self._model.graph
        self._inputs = frozenset(graph.inputs)
        self._inference = Inference(
            self._model, SymbolTable(graph, self._given, self.limits, self.least), graph
        )

    def dtype(self, value: ir.Value) -> ir.DataType | Unknown:
        info = self._inference.info(value)
        return Unknown(info.reason or "its type is unknown") if info.dtype is None else info.dtype

    def shape(self, value: ir.Value) -> tuple[Expr, ...] | Unknown:
        """Unknown only if the rank is: a dim that no rule gives is a fresh symbol."""
        info = self._inference.info(value)
        return Unknown(info.reason or "its rank is unknown") if info.shape is None else info.shape

    def value(self, value: ir.Value) -> tuple[Expr, ...] | Unknown:
        """The flattened contents of a small int64, int32 or bool tensor."""
        integers = self._inference.info(value).integers()
        return Unknown("not a small integer tensor computed from sizes") if integers is None else integers

    def facts(
        self, values: Sequence[ir.Value], assuming: Mapping[str, Expr] | None = None
    ) -> list[Facts | Unknown]:
        """What is known of `values`, over symbols s0, s1, ... that are blind to the model's names.

        A symbol that is no dim of an input has a u for the s. `assuming` replaces some symbols first.
        """
        infos = [self._inference.info(value) for value in values]
        assumed = _stated(infos, assuming)
        renamed = canonical_symbols(list(assumed.values()), self._inputs)
        text = {expr: str(each.substitute(renamed)) for expr, each in assumed.items()}
        answers: list[Facts | Unknown] = []
        for info in infos:
            known = _contents(info)
            if info.dtype is None or info.shape is None:
                answers.append(Unknown(info.reason or "its type is unknown"))
            else:
                printed = None if known is None else tuple(text[element] for element in known)
                answers.append(Facts(int(info.dtype), tuple(text[dim] for dim in info.shape), printed))
        return answers

    def renamed_symbols(
        self, values: Sequence[ir.Value], assuming: Mapping[str, Expr] | None = None
    ) -> dict[str, str]:
        """For each symbol in the `facts` of these values, the name that it has here."""
        assumed = _stated([self._inference.info(value) for value in values], assuming)
        return {
            twin.name: name for name, twin in canonical_symbols(list(assumed.values()), self._inputs).items()
        }

    def info(self, value: ir.Value) -> Info:
        """The whole record, floats and partly known contents included. For the passes of this package."""
        return self._inference.info(value)

    def view(self, node: ir.Node) -> NodeView:
        """The node as the rules of its op see it. For the passes of this package."""
        return self._inference.view(node)

    def has_data_dependent_sizes(self) -> bool:
        """Whether any answer so far needed a symbol that is no input's dim."""
        return self._inference.symbols.data_dependent > 0


def _contents(info: Info) -> tuple[Expr, ...] | None:
    return None if info.from_weight else info.integers()


def _stated(infos: Sequence[Info], assuming: Mapping[str, Expr] | None) -> dict[Expr, Expr]:
    """Each expression that facts would state, with what it becomes."""
    exprs = (expr for info in infos for expr in (*(info.shape or ()), *(_contents(info) or ())))
    return {expr: expr.substitute(assuming) if assuming else expr for expr in dict.fromkeys(exprs)}
