"""The record of one op."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field

from passes.ops.record.following import Followed
from passes.ops.record.needs import Need
from passes.ops.record.roles import Kind, Role, RoleRule
from passes.ops.record.signatures import UNQUANTISED, Signature
from passes.ops.record.traits import NO_TRAITS, Trait, with_implied
from passes.ops.record.view import NodeView
from passes.symbolic.expr import Expr
from passes.symbolic.info import Output

ShapeRule = Callable[[NodeView], Output | list[Output]]
NeedsRule = Callable[[NodeView], Iterable[Need]]

MICROSOFT = "com.microsoft"
BY_ONNX = None
"""In place of a shape rule: ONNX's own inference answers, or onnxruntime's for an op that ONNX lacks."""
NOT_COMPILED = None
"""In place of an op's needs: its nodes fall back to onnxruntime."""

NORM_COST, PRODUCT_COST, LAYER_COST = 0.03, 0.1, 0.3


@dataclass(frozen=True)
class Op:
    """All that is known of an op, but for how a back end compiles it. A place is the number of an operand."""

    names: str
    """With spaces between them, if several ops are alike in everything."""
    shape: ShapeRule | None = BY_ONNX
    """Gives each result's type and shape, and the elements of a small one."""
    needs: NeedsRule | None = NOT_COMPILED
    """Gives what must hold of a node's sizes and indices. Guards test it, and the check's inputs meet it.

    The first line of the rule's docstring stands in docs/reference/operators.md.
    """
    traits: Trait = NO_TRAITS
    _: KW_ONLY
    domain: str = ""
    since: int = 1
    """The first opset that the shape rule understands. Before it, the op took other operands."""
    attributes: Mapping[str, Collection[object] | None] | None = None
    """Of one of onnxruntime's own ops, which gain attributes with no new version: those that the farm implements."""

    deciding: tuple[int, ...] = ()
    """The places that set a shape, an axis, a mode or an exponent, in any opset. A constant there decides the code."""
    steering: tuple[int, ...] = ()
    """The places of indices and conditions. They decide no code, but they decide guards, and which bodies are kept."""
    values: Mapping[int, Kind | RoleRule] = field(default_factory=dict)
    """What the check should draw at each place, where the needs do not say it."""
    thresholds: Callable[[NodeView], Iterable[float]] | None = None
    """The values of the first operand at which the op starts to behave differently, by its attributes."""
    follows: Callable[[NodeView, int], Followed] | None = None
    """Whether it treats each position along an axis of its result by itself. An elementwise op need not say so."""
    signature: Signature = UNQUANTISED
    """The places of its stored integers, their scales and their zero points."""

    cost: float = 0.01
    """Rough seconds of compile time."""
    work: Callable[[NodeView], Expr] | None = None
    """How many multiplications one run takes, if that is more than a few for each element of the result."""
    terms: Callable[[NodeView], int] = lambda _view: 1
    """How many products with a weight each of its sums has."""
    factors: int = 0
    """How many of its first operands `precision=bf16` may narrow."""

    def __post_init__(self) -> None:
        quantised = NO_TRAITS if self.signature is UNQUANTISED else Trait.QUANTISED
        object.__setattr__(self, "traits", with_implied(self.traits | quantised))

    @property
    def is_compiled(self) -> bool:
        return self.needs is not NOT_COMPILED

    def has(self, traits: Trait) -> bool:
        """Whether it has any of them."""
        # Flag's own operators are slow, and this is asked several times of every node.
        return self.traits._value_ & traits._value_ != 0

    def roles(self, view: NodeView) -> Iterator[tuple[int, Role]]:
        """`values`, for the operands that this node has."""
        for place, stated in self.values.items():
            if not view.has(place):
                continue
            if isinstance(stated, Kind):
                yield place, Role(stated, terms=self.terms(view) if stated in (Kind.SUMMED, Kind.BIAS) else 1)
            elif (role := stated(view)) is not None:
                yield place, role


def takes(*free: str, **limited: Collection[object]) -> dict[str, Collection[object] | None]:
    """For `Op.attributes`: those that may have any value, and the values of the others."""
    return {**dict.fromkeys(free), **limited}


def like_first(view: NodeView) -> Output:
    """The shape rule of an op whose result has the type and the shape of its first operand."""
    info = view.input(0)
    return Output(info.dtype, info.shape, reason=info.reason)


def nothing(_view: NodeView) -> Iterable[Need]:
    """The needs of an op that takes operands of any size and any value."""
    return ()
