"""Draws build time against depth as SVG."""

import math
from collections.abc import Mapping, Sequence

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 720, 340, 56, 250, 20, 46
_COLOURS = ("#8c8c8c", "#d97706", "#2563eb")


def depth_chart(depths: Sequence[int], series: Mapping[str, Sequence[float]]) -> str:
    longest = max(max(times) for times in series.values())
    step = next(step for step in (1, 2, 5, 10, 20, 50, 100, 200, 500, math.inf) if longest / step <= 7)
    top = math.ceil(longest / step) * step

    def x(depth: float) -> float:
        return round(_LEFT + depth / max(depths) * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(seconds: float) -> float:
        return round(_HEIGHT - _BOTTOM - seconds / top * (_HEIGHT - _TOP - _BOTTOM), 1)

    def text(left: float, down: float, content: object, anchor: str = "middle", colour: str = "#444") -> str:
        return f'<text x="{left}" y="{down}" text-anchor="{anchor}" fill="{colour}">{content}</text>'

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for seconds in range(0, int(top) + 1, int(step)):
        parts.append(f'<path d="M{x(0)} {y(seconds)}H{x(max(depths))}" stroke="#e5e5e5"/>')
        parts.append(text(x(0) - 8, y(seconds) + 4, f"{seconds} s", "end"))
    parts += [text(x(depth), y(0) + 18, depth) for depth in depths]
    parts.append(text(x(max(depths) / 2), _HEIGHT - 8, "layers"))
    label_at = -math.inf
    for (name, times), colour in zip(series.items(), _COLOURS, strict=True):
        points = [(x(depth), y(seconds)) for depth, seconds in zip(depths, times, strict=True)]
        line = " ".join(f"{a},{b}" for a, b in points)
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += [f'<circle cx="{a}" cy="{b}" r="3.5" fill="{colour}"/>' for a, b in points]
        label_at = max(points[-1][1], label_at + 16)
        parts.append(text(points[-1][0] + 10, label_at, f"{name}: {times[-1]:.3g} s", "start", colour))
    size = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, *parts, "</svg>\n"])
