"""Numbers as they are shown to people."""

from collections import Counter
from collections.abc import Mapping, Sequence

_MOST_SHAPES = 4
_MOST_COUNTS = 5


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def duration(seconds: float) -> str:
    if seconds < 0.001:
        return f"{seconds * 1e6:.0f} us"
    if seconds < 0.9995:
        return f"{seconds * 1e3:.3g} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return "{} min {} s".format(*divmod(round(seconds), 60))


def share(part: float) -> str:
    """In percent, unless that would be mostly zeros."""
    return f"{part * 100:.3g}%" if part >= 1e-4 else f"{part:.2g}"


def beside(figure: float, limit: float, digits: int = 3) -> str:
    """With more digits if it takes more to show on which side of `limit` it lies."""
    whole = len(f"{figure:.0f}") if figure < 1e9 else 0
    texts = (f"{figure:.{count}g}" for count in range(max(digits, whole), 18))
    side = (figure < limit, figure > limit)
    return next(text for text in texts if (float(text) < limit, float(text) > limit) == side)


def listed_counts(counts: Counter[str]) -> str:
    listed = ", ".join(f"{count:,} {name}" for name, count in counts.most_common(_MOST_COUNTS))
    return listed + (", ..." if len(counts) > _MOST_COUNTS else "")


def listed_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    listed = [f"{name} {list(shape)}" for name, shape in shapes.items()]
    return (", ".join(listed[:_MOST_SHAPES]) or "no inputs") + (", ..." if len(listed) > _MOST_SHAPES else "")
