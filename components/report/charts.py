"""The geometry of a line chart, for the report's inline SVG."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 400, 170
MAX_POINTS = 500


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, list[tuple[float, float]]]  # by their names, which one alone needs not have
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def line_chart(title: str, lines: Mapping[str, Sequence[tuple[float, float]]]) -> Chart:
    """Each point is a step and a value. A long run is drawn as the means of neighbouring ones."""
    means = {
        name: [group.mean(0) for group in np.array_split(np.array(it), min(len(it), MAX_POINTS))]
        for name, it in lines.items()
    }
    x_ticks = _ticks(max(step for points in lines.values() for step, _ in points))
    y_ticks = _ticks(max(value for points in means.values() for _, value in points))

    def x_of(step: float) -> float:
        return round(WIDTH * step / x_ticks[-1], 1)

    def y_of(value: float) -> float:
        return round(HEIGHT * (1 - max(0, value) / y_ticks[-1]), 1)

    return Chart(
        title,
        {name: [(x_of(x), y_of(y)) for x, y in points] for name, points in means.items()},
        [(x_of(tick), _label(tick)) for tick in x_ticks if tick == int(tick)],
        [(y_of(tick), _label(tick)) for tick in y_ticks],
    )


def share_chart(title: str, lines: Mapping[str, Iterable[tuple[float, float]]]) -> Chart:
    """Both axes run from 0 to 1."""
    ticks = _ticks(1)
    return Chart(
        title,
        {
            name: [(round(WIDTH * x, 1), round(HEIGHT * (1 - y), 1)) for x, y in points]
            for name, points in lines.items()
        },
        [(WIDTH * tick, _label(tick)) for tick in ticks],
        [(HEIGHT * (1 - tick), _label(tick)) for tick in ticks],
    )


def _ticks(top: float) -> list[float]:
    top = top if top > 0 else 1
    unit = 10 ** math.floor(math.log10(top / 5))
    gap = next(unit * size for size in (1, 2, 5, 10, 20) if top / (unit * size) <= 5)
    return [gap * index for index in range(math.ceil(top / gap) + 1)]


def _label(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"
