"""Draws loss curves as SVG, so that the example needs nothing but PyTorch."""

from collections.abc import Mapping, Sequence
from math import isfinite

LEFT, RIGHT, TOP, BOTTOM = 60, 620, 20, 350
TICKS = 4
# The first curve is wide and pale, so that a second one which coincides with it still shows.
STROKES = ('stroke="#f0a860" stroke-width="5"', 'stroke="#14508c" stroke-width="1.5"')


def _label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'


def draw(curves: Mapping[str, Sequence[float]]) -> str:
    last_step = max(1, *(len(losses) - 1 for losses in curves.values()))
    highest = max(filter(isfinite, [1e-6, *(loss for it in curves.values() for loss in it)]))

    def x(step: float) -> float:
        return LEFT + (RIGHT - LEFT) * step / last_step

    def y(loss: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * loss / highest

    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 400" font-family="sans-serif"'
        ' font-size="13" stroke-linejoin="round">',
        '<rect width="640" height="400" fill="white"/>',
        _label((LEFT + RIGHT) / 2, BOTTOM + 40, "Training loss by step"),
    ]
    for tick in range(TICKS + 1):
        step, loss = last_step * tick // TICKS, highest * tick / TICKS
        parts.append(f'<path d="M{LEFT} {y(loss):.1f} H{RIGHT}" stroke="#ddd"/>')
        parts.append(_label(LEFT - 8, y(loss) + 4, f"{loss:.2f}", "end"))
        parts.append(_label(x(step), BOTTOM + 18, str(step + 1)))
    for index, (name, losses) in enumerate(curves.items()):
        points = " ".join(f"{x(step):.1f},{y(loss):.1f}" for step, loss in enumerate(losses))
        row = TOP + 20 * (index + 1)
        parts.append(f'<polyline points="{points}" fill="none" {STROKES[index]}/>')
        parts.append(f'<path d="M{RIGHT - 110} {row} h30" {STROKES[index]}/>')
        parts.append(_label(RIGHT - 70, row + 4, name, "start"))
    return "\n".join([*parts, "</svg>\n"])
