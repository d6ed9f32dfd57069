"""Curves against message size, on log axes, as an SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape

from horovod.runner.benchmark.units import show_size

# The background is transparent, so every colour must show on both white and black.
_INK = "#7a828c"
_COLOURS = ("#2f81f7", "#dd6b10", "#1f9d63", "#b45fd6", "#e04a5f", "#a08a1c")
_DASHES = ("none", "7 4", "2 4", "10 4 2 4")  # For readers who cannot tell the colours apart.
_WIDTH, _LEFT, _RIGHT, _PLOT_HEIGHT = 720, 94, 688, 290
_LETTER_WIDTH, _LINE_HEIGHT = 7.5, 20
_MOST_TICKS = 9


def _text(x: float, y: float, text: str, anchor: str = "middle", more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{more}>{escape(text)}</text>'


def _line(points: Sequence[tuple[float, float]], style: str) -> str:
    places = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{places}" fill="none" {style}/>'


def _style(index: int) -> str:
    colour, dashes = _COLOURS[index % len(_COLOURS)], _DASHES[index % len(_DASHES)]
    return f'stroke="{colour}" stroke-width="{2 if index else 3}" stroke-dasharray="{dashes}"'


def _span(logarithms: Sequence[float]) -> tuple[int, int]:
    least = math.floor(min(logarithms))
    return least, max(math.ceil(max(logarithms)), least + 1)


def _ticks(least: int, most: int) -> range:
    return range(least, most + 1, math.ceil((most - least + 1) / _MOST_TICKS))


def _power_of_ten(power: int) -> str:
    return f"{10.0**power:,.{max(-power, 0)}f}" if abs(power) <= 6 else f"1e{power}"


def _legend(names: Sequence[str], y: float) -> tuple[list[str], float]:
    """The legend's SVG elements, and the y of its last line."""
    parts, x = [], float(_LEFT)
    for index, name in enumerate(names):
        width = 52 + _LETTER_WIDTH * len(name)
        if x > _LEFT and x + width > _WIDTH:
            x, y = _LEFT, y + _LINE_HEIGHT
        parts.append(_line([(x, y - 4), (x + 28, y - 4)], _style(index)))
        parts.append(_text(x + 34, y, name, "start"))
        x += width
    return parts, y


def plot(series: Mapping[str, Sequence[tuple[int, float]]], title: str, y_label: str) -> str:
    """The SVG of named series of (bytes, value). The first is drawn boldest, and on top."""
    points = [point for one in series.values() for point in one]
    if not points or not all(0 < number < math.inf for point in points for number in point):
        raise ValueError("a plot on log axes needs at least one point, and only positive numbers")
    x_least, x_most = _span([math.log2(size) for size, _ in points])
    y_least, y_most = _span([math.log10(value) for _, value in points])
    parts, legend_end = _legend(list(series), 48)
    top = legend_end + 18
    bottom, height = top + _PLOT_HEIGHT, top + _PLOT_HEIGHT + 54

    def x_of(power: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (power - x_least) / (x_most - x_least)

    def y_of(power: float) -> float:
        return bottom - _PLOT_HEIGHT * (power - y_least) / (y_most - y_least)

    grid = f'stroke="{_INK}" stroke-opacity="0.25"'
    for power in _ticks(x_least, x_most):
        parts.append(_line([(x_of(power), top), (x_of(power), bottom)], grid))
        parts.append(_text(x_of(power), bottom + 20, show_size(2**power)))
    for power in _ticks(y_least, y_most):
        parts.append(_line([(_LEFT, y_of(power)), (_RIGHT, y_of(power))], grid))
        parts.append(_text(_LEFT - 8, y_of(power) + 4, _power_of_ten(power), "end"))
    for index, one in reversed(list(enumerate(series.values()))):
        places = [(x_of(math.log2(size)), y_of(math.log10(value))) for size, value in sorted(one)]
        colour = _COLOURS[index % len(_COLOURS)]
        parts.append(_line(places, _style(index)))
        parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{colour}"/>' for x, y in places]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height:g}" '
            f'viewBox="0 0 {_WIDTH} {height:g}" role="img" font-family="sans-serif" '
            f'font-size="13" fill="{_INK}">',
            f"<title>{escape(title)}</title>",
            _text(_LEFT, 22, title, "start", ' font-size="15" font-weight="bold"'),
            _text((_LEFT + _RIGHT) / 2, bottom + 44, "message size"),
            _text(-(top + bottom) / 2, 15, y_label, more=' transform="rotate(-90)"'),
            *parts,
            "</svg>\n",
        ]
    )
