"""Evaluates the expressions of sizes that a bundle stores, such as `min(n, 512) - 1`."""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache

from farm_runtime.errors import InputError, UsageError

_BINARY: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def evaluate(expression: str, sizes: Mapping[str, int]) -> int:
    """Raises ZeroDivisionError if it divides by a size that is 0."""
    try:
        return _value(_parse(expression), sizes)
    except (SyntaxError, ValueError, KeyError, RecursionError, MemoryError):
        raise UsageError(
            f"the bundle is damaged: {expression[:80]!r} is not an expression of its sizes; build it again"
        ) from None


def listed(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def division_by_zero(sizes: Mapping[str, int]) -> InputError:
    return InputError(f"the model divides by a size that is 0, with {listed(sizes)}")


def symbols_of(expression: str) -> list[str]:
    """In the order in which they are written."""
    nodes = list(ast.walk(_parse(expression)))
    functions = [node.func for node in nodes if isinstance(node, ast.Call)]
    names = [node for node in nodes if isinstance(node, ast.Name) and node not in functions]
    return [node.id for node in sorted(names, key=lambda node: node.col_offset)]


@lru_cache(4096)
def _parse(expression: str) -> ast.expr:
    return ast.parse(expression.strip(), mode="eval").body


def _value(node: ast.expr, sizes: Mapping[str, int]) -> int:
    # A sum of thousands of sizes leans to the left, and is too deep to recurse into.
    pending = []
    while isinstance(node, ast.BinOp):
        pending.append(node)
        node = node.left
    match node:
        case ast.Constant(value=int(number)):
            result = number
        case ast.Name(id=name):
            result = sizes[name]
        case ast.UnaryOp(op=ast.USub()):
            result = -_value(node.operand, sizes)
        case ast.Call(func=ast.Name(id="min" | "max" as name)):
            result = (min if name == "min" else max)(_value(each, sizes) for each in node.args)
        case _:
            raise ValueError
    for each in reversed(pending):
        result = _BINARY[type(each.op)](result, _value(each.right, sizes))
    return result
