"""Places the Pareto plot's labels beside what they name, clear of one another."""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass

import plotly.graph_objects as go

from dpmerge_core.common.display import listing
from dpmerge_core.frontier import Point
from dpmerge_core.scoring.metrics import Metric


@dataclass(frozen=True)
class Frame:
    """The plot's ranges, and where a value lies in them."""

    left: float
    right: float
    bottom: float
    top: float
    log: bool
    target: float
    metric: Metric
    delta: float

    def x(self, epsilon: float) -> float:
        """In the units that Plotly's ranges and annotations take."""
        return math.log10(max(epsilon, self.left)) if self.log else epsilon

    def across(self, epsilon: float) -> float:
        return (self.x(epsilon) - self.x(self.left)) / (self.x(self.right) - self.x(self.left))

    def at(self, share: float) -> float:
        value = self.x(self.left) + share * (self.x(self.right) - self.x(self.left))
        return 10**value if self.log else value

    def up(self, accuracy: float) -> float:
        return (accuracy - self.bottom) / (self.top - self.bottom)


def frame_around(
    spots: Sequence[tuple[float, float]], target: float, metric: Metric, delta: float
) -> Frame:
    xs, ys = [target, *(x for x, _ in spots)], [y for _, y in spots]
    pad = max(max(ys) - min(ys), 0.01) * 0.18
    log = min(xs) > 0 and max(xs) / min(xs) > 12
    left, right = (min(xs) / 1.7, max(xs) * 1.5) if log else (0.0, max(xs) * 1.15 or 1.0)
    return Frame(left, right, min(ys) - pad, max(ys) + pad, log, target, metric, delta)


def label(
    plot: go.Figure, frame: Frame, x: float, y: float, text: str, colour: str, **place: object
) -> None:
    plot.add_annotation(
        x=frame.x(x), y=y, text=text, showarrow=False, font={"color": colour, "size": 14}, **place
    )


def name_models(
    plot: go.Figure, frame: Frame, inputs: list[tuple[str, float, float]], ink: str
) -> list[tuple[float, float]]:
    """One label for models that lie close together. Returns the labels' places."""
    names, xs, ys = zip(*inputs, strict=True)
    groups: list[list[int]] = []
    for at in range(len(inputs)):
        near = (
            g
            for g in groups
            if abs(frame.across(xs[g[0]]) - frame.across(xs[at])) < 0.04
            and abs(frame.up(ys[g[0]]) - frame.up(ys[at])) < 0.055
        )
        if group := next(near, None):
            group.append(at)
        else:
            groups.append([at])
    places = []
    for group in groups:
        x, y = xs[group[0]], sum(ys[at] for at in group) / len(group)
        text = listing(
            (names[at] if len(names[at]) <= 24 else names[at][:23] + "…" for at in group), 3
        )
        text = f"Model {text}" if len(text) < 3 else text
        leftward = frame.across(x) > 0.009 * len(text) + 0.02
        side = (
            {"xanchor": "right", "xshift": -9}
            if leftward
            else {"xanchor": "left", "yanchor": "top", "xshift": 6}
        )
        label(plot, frame, x, y, html.escape(text, quote=False), ink, **side)
        places.append((frame.across(x) + (-0.04 if leftward else 0.04), frame.up(y)))
    return places


def _height(points: list[Point], epsilon: float) -> float | None:
    return max((point.score for point in points if point.price <= epsilon), default=None)


def _clearance(x: float, y: float, half: float, taken: list[tuple[float, float]]) -> float:
    """How far a label of half-width `half` is from the others, up to what is enough."""
    return min([0.02, *(max(abs(x - a) - half - 0.05, abs(y - b) - 0.045) for a, b in taken)])


def name_dashed(
    plot: go.Figure,
    frame: Frame,
    points: list[Point],
    colour: str,
    taken: list[tuple[float, float]],
) -> None:
    """Beside its longest climb: where it is flat, it lies under the solid curve."""
    if len(points) < 2:
        return

    def climb(point: Point) -> float:
        before = _height(points, frame.at(frame.across(point.price) - 0.02))
        return point.score - (before or points[0].score)

    top = max(points, key=climb)
    y = top.score - climb(top) / 2
    label(plot, frame, top.price, y, "by RDP", colour, xanchor="left", xshift=4)
    taken.append((frame.across(top.price) + 0.03, frame.up(y)))


def name_curve(
    plot: go.Figure, frame: Frame, points: list[Point], above: bool, text: str, colour: str,
    taken: list[tuple[float, float]], others: list[list[Point]],
) -> None:  # fmt: skip
    """Puts the name along its curve, where it is flat and clear of all else."""
    half = 0.0042 * len(text)
    lift = 0.035 if above else -0.035

    def span(line: list[Point], share: float) -> list[float | None]:
        return [_height(line, frame.at(share + side * half)) for side in (-1, 1)]

    def room(share: float) -> float:
        low, high = span(points, share)
        if low is None or high is None:
            return -math.inf
        y = frame.up(high if above else low) + lift
        gaps = [_clearance(share, y, half, taken), abs(share - frame.across(frame.target)) - half]
        for other in others:
            start, end = span(other, share)
            if end is not None:
                gaps.append(max(frame.up(start or other[0].score) - y, y - frame.up(end)) - 0.015)
        return min(gaps) - 0.3 * (frame.up(high) - frame.up(low)) - 0.01 * abs(share - 0.55)

    share = max((s / 50 for s in range(50) if half < s / 50 < 1 - half), key=room)
    y = span(points, share)[above] or points[0].score
    anchor = {"yanchor": "bottom", "yshift": 2} if above else {"yanchor": "top", "yshift": -2}
    label(plot, frame, frame.at(share), y, text, colour, **anchor)
    taken.append((share, frame.up(y) + lift))
