"""Draws times relative to the GEMM's as pairs of bars, in SVG. Needs matplotlib."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

INK, FAINT_INK, UNFUSED, FREENORM = "#1f2328", "#59636e", "#c3c9d0", "#1f6feb"
WIDTH_INCHES, GROUP_INCHES, MARGIN_INCHES = 8.4, 0.4, 1.3
BAR_HEIGHT = 0.38  # As a share of a group's height.

# The default style has an opaque white background, so the chart stays legible on a dark page.
STYLE = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "text.color": INK,
    "figure.constrained_layout.h_pad": 0.15,
    "figure.constrained_layout.w_pad": 0.15,
    "svg.fonttype": "none",  # Outlines would make the file several times as large.
    "svg.hashsalt": "freenorm",  # Otherwise the ids are random.
}


class Group(NamedTuple):
    title: str
    detail: str
    unfused: float
    freenorm: float


def _plot(axes: Axes, groups: Sequence[Group]) -> None:
    axes.axvline(1, color=INK, linewidth=1, linestyle="--", label="cuBLAS's GEMMs alone")
    for name, times, color, ink, side in (
        ("Unfused", [group.unfused for group in groups], UNFUSED, INK, -1),
        ("freenorm", [group.freenorm for group in groups], FREENORM, "white", 1),
    ):
        places = [place + side * BAR_HEIGHT / 2 for place in range(len(groups))]
        axes.barh(places, times, BAR_HEIGHT, color=color, label=name)
        # Times stand at the bars' start, since many bars end at the dashed line.
        for place, time in zip(places, times, strict=True):
            axes.text(0.01, place, f"{time:.2f}", va="center_baseline", size=8, color=ink)
    for place, group in enumerate(groups):
        label = partial(axes.annotate, xy=(0, place), textcoords="offset points", ha="right")
        label(group.title, xytext=(-8, 2), size=10, c=INK)
        label(group.detail, xytext=(-8, -9), size=8, c=FAINT_INK)
    axes.set_ylim(len(groups) - 0.45, -0.55)
    axes.set_yticks([])
    axes.set_xlabel("Time, relative to the GEMMs alone. Shorter is faster.")
    axes.spines[["left", "right", "top"]].set_visible(False)


def draw(title: str, groups: Sequence[Group], path: Path) -> None:
    """With one version of matplotlib, the same arguments give the same bytes."""
    with matplotlib.style.context(["default", STYLE]):
        height = MARGIN_INCHES + GROUP_INCHES * len(groups)
        figure = Figure(figsize=(WIDTH_INCHES, height), layout="constrained")
        axes = figure.add_subplot()
        _plot(axes, groups)
        axes.set_title(title, loc="left", size=11, weight="bold", pad=24)
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, borderpad=0)
        figure.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
