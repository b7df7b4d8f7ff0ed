"""The Pareto plot: privacy across, accuracy up."""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass

import plotly.graph_objects as go

from dpmerge_core.evaluation import Evaluation
from dpmerge_core.frontier import Point
from dpmerge_core.frontier.combination import Combination
from dpmerge_core.frontier.selection import Selection
from dpmerge_core.messages import listing, show_epsilon
from dpmerge_core.models.metrics import Metric
from dpmerge_core.workspace.store import Settings

# Okabe and Ito's blue and orange, shaded to read on each background.
_COLOURS = {
    False: {"lc": "#0072B2", "rs": "#C77700", "ink": "#262730"},
    True: {"lc": "#56B4E9", "rs": "#E69F00", "ink": "#FAFAFA"},
}
_NAMES = {"lc": "Best average (LC)", "rs": "Best random pick (RS)"}
_ROUND = [m * 10.0**e for e in range(-4, 10) for m in (1, 2, 5)]


@dataclass(frozen=True)
class _Frame:
    """The plot's ranges, and where a value lies in them."""

    left: float
    right: float
    bottom: float
    top: float
    log: bool
    target: float
    metric: Metric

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


def _frame(spots: Sequence[tuple[float, float]], target: float, metric: Metric) -> _Frame:
    xs, ys = [target, *(x for x, _ in spots)], [y for _, y in spots]
    pad = max(max(ys) - min(ys), 0.01) * 0.18
    log = min(xs) > 0 and max(xs) / min(xs) > 12
    left, right = (min(xs) / 1.7, max(xs) * 1.5) if log else (0.0, max(xs) * 1.15 or 1.0)
    return _Frame(left, right, min(ys) - pad, max(ys) + pad, log, target, metric)


def figure(
    evaluation: Evaluation | None,
    lc: Combination,
    rs: Selection,
    metric: Metric,
    settings: Settings,
    dark: bool,
) -> go.Figure | None:
    """None where no model has both an ε and an accuracy."""
    inputs = [
        (model.name, own.epsilon or 0.0, float(accuracy))
        for (model, own), accuracy in zip(rs.own.items(), rs.accuracies, strict=True)
    ]
    if not inputs:
        return None
    colours = _COLOURS[dark]
    stepwise = settings.basis == "stepwise"
    curves = {"lc": lc.frontier(settings.basis), "rs": rs.frontier("pld") or rs.frontier("rdp")}
    if all(max(merge.weights) == 1 for merge in lc.accuracies):
        curves["lc"] = []
    dashed = lc.frontier(settings.basis, "rdp") if settings.method == "lc" else rs.frontier("rdp")
    dashed = dashed if curves[settings.method] else []
    star = _star(evaluation, stepwise)
    spots = [(x, y) for _, x, y in inputs] + ([star[:2]] if star else [])
    spots += [(p.epsilon, p.accuracy) for points in (*curves.values(), dashed) for p in points]
    frame = _frame(spots, settings.target, metric)

    plot = go.Figure()
    _shade(plot, frame, settings.target, colours["ink"])
    _curve(plot, frame, dashed, settings.method, colours[settings.method], "dash")
    for method in ("rs", "lc"):
        _curve(plot, frame, curves[method], method, colours[method], "solid")
    taken = _inputs(plot, frame, inputs, colours["ink"])
    if star:
        plot.add_scatter(
            x=[star[0]],
            y=[star[1]],
            mode="markers",
            hoverinfo="text",
            hovertext=star[2],
            name="Your merge",
            marker={
                "symbol": "star",
                "size": 22,
                "color": colours[settings.method],
                "line": {"width": 1, "color": colours["ink"]},
            },
        )
        _name_star(plot, frame, star[0], star[1], colours[settings.method], taken)
    if dashed:
        _name_dashed(plot, frame, dashed, colours[settings.method], taken)
    for method, points in curves.items():
        text = _NAMES[method] + (", step-wise" if stepwise and method == "lc" else "")
        if points:
            others = [line for line in (*curves.values(), dashed) if line and line is not points]
            _name_curve(plot, frame, points, method == "lc", text, colours[method], taken, others)
    _axes(plot, frame, settings)
    return plot


def _star(evaluation: Evaluation | None, stepwise: bool) -> tuple[float, float, str] | None:
    if evaluation is None or evaluation.score is None or not evaluation.certified.finite:
        return None
    shown, value = evaluation.certified, evaluation.score.value
    text = (
        f"Your merge: {evaluation.scorer.metric.show(value)}, certified ε "
        f"{show_epsilon(shown.epsilon)}"
    )
    if stepwise and evaluation.stepwise.finite:
        shown = evaluation.stepwise
        text += f", step-wise ε {show_epsilon(shown.epsilon)}"
    return shown.epsilon or 0.0, value, text


def _label(
    plot: go.Figure, frame: _Frame, x: float, y: float, text: str, colour: str, **place: object
) -> None:
    plot.add_annotation(
        x=frame.x(x), y=y, text=text, showarrow=False, font={"color": colour, "size": 14}, **place
    )


def _shade(plot: go.Figure, frame: _Frame, target: float, ink: str) -> None:
    upright = {"yref": "paper", "y0": 0, "y1": 1, "x0": target, "layer": "below"}
    plot.add_shape(
        type="rect",
        x1=frame.right * 100,
        fillcolor="rgba(128,128,128,0.14)",
        line_width=0,
        **upright,
    )
    plot.add_shape(type="line", x1=target, line={"color": "gray", "width": 1.5}, **upright)
    room = frame.across(target) < 0.8
    text = f"Over the target (ε > {target:g})" if room else "Over target"
    _label(
        plot,
        frame,
        target,
        1,
        text,
        ink,
        yref="paper",
        xanchor="left",
        yanchor="top",
        xshift=4,
        opacity=0.7,
    )


def _curve(
    plot: go.Figure, frame: _Frame, points: list[Point], method: str, colour: str, dash: str
) -> None:
    if not points:
        return
    plot.add_scatter(
        x=[*(p.epsilon for p in points), frame.right],
        y=[*(p.accuracy for p in points), points[-1].accuracy],
        mode="lines",
        name=_NAMES[method] + (", by RDP" if dash == "dash" else ""),
        # No average between two measured ones is claimed, so LC is a staircase.
        line={
            "color": colour,
            "dash": dash,
            "width": 3 if dash == "solid" else 1.5,
            "shape": "hv" if method == "lc" else "linear",
        },
        hoverinfo="text+name",
        hovertext=[
            f"{frame.metric.show(p.accuracy)} at ε {show_epsilon(p.epsilon)}"
            for p in (*points, points[-1])
        ],
        hoverlabel={"namelength": -1},
    )


def _inputs(
    plot: go.Figure, frame: _Frame, inputs: list[tuple[str, float, float]], ink: str
) -> list[tuple[float, float]]:
    """Draws the models, with one label for close ones. Returns the labels' places."""
    names, xs, ys = zip(*inputs, strict=True)
    plot.add_scatter(
        x=xs,
        y=ys,
        mode="markers",
        marker={"size": 10, "color": ink},
        name="Models",
        hoverinfo="text",
        hovertext=[
            (f"{html.escape(n, quote=False)}: {frame.metric.show(y)}, ε {show_epsilon(x)}")
            for n, x, y in inputs
        ],
    )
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
        _label(plot, frame, x, y, html.escape(text, quote=False), ink, **side)
        places.append((frame.across(x) + (-0.04 if leftward else 0.04), frame.up(y)))
    return places


def _height(points: list[Point], epsilon: float) -> float | None:
    return max((point.accuracy for point in points if point.epsilon <= epsilon), default=None)


def _clearance(x: float, y: float, half: float, taken: list[tuple[float, float]]) -> float:
    """How far a label of half-width `half` is from the others, up to what is enough."""
    return min([0.02, *(max(abs(x - a) - half - 0.05, abs(y - b) - 0.045) for a, b in taken)])


def _name_star(
    plot: go.Figure,
    frame: _Frame,
    x: float,
    y: float,
    colour: str,
    taken: list[tuple[float, float]],
) -> None:
    def place(corner: tuple[int, int]) -> tuple[float, float]:
        return frame.across(x) + 0.06 * corner[0], frame.up(y) + 0.05 * corner[1]

    corners = [c for c in ((-1, 1), (1, -1), (1, 1), (-1, -1)) if 0.05 < place(c)[0] < 0.95]
    side, rise = max(corners, key=lambda c: _clearance(*place(c), 0.045, taken), default=(1, 1))
    _label(
        plot, frame, x, y, "<b>Your merge</b>", colour, xshift=8 * side, yshift=7 * rise,
        xanchor="left" if side > 0 else "right", yanchor="bottom" if rise > 0 else "top",
    )  # fmt: skip
    taken.append(place((side, rise)))


def _name_dashed(
    plot: go.Figure,
    frame: _Frame,
    points: list[Point],
    colour: str,
    taken: list[tuple[float, float]],
) -> None:
    """Beside its longest climb: where it is flat, it lies under the solid curve."""
    if len(points) < 2:
        return

    def climb(point: Point) -> float:
        before = _height(points, frame.at(frame.across(point.epsilon) - 0.02))
        return point.accuracy - (before or points[0].accuracy)

    top = max(points, key=climb)
    y = top.accuracy - climb(top) / 2
    _label(plot, frame, top.epsilon, y, "by RDP", colour, xanchor="left", xshift=4)
    taken.append((frame.across(top.epsilon) + 0.03, frame.up(y)))


def _name_curve(
    plot: go.Figure, frame: _Frame, points: list[Point], above: bool, text: str, colour: str,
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
                gaps.append(
                    max(frame.up(start or other[0].accuracy) - y, y - frame.up(end)) - 0.015
                )
        return min(gaps) - 0.3 * (frame.up(high) - frame.up(low)) - 0.01 * abs(share - 0.55)

    share = max((s / 50 for s in range(50) if half < s / 50 < 1 - half), key=room)
    y = span(points, share)[above] or points[0].accuracy
    anchor = {"yanchor": "bottom", "yshift": 2} if above else {"yanchor": "top", "yshift": -2}
    _label(plot, frame, frame.at(share), y, text, colour, **anchor)
    taken.append((share, frame.up(y) + lift))


def _axes(plot: go.Figure, frame: _Frame, settings: Settings) -> None:
    basis = (
        "step-wise estimate for LC, certified for the rest"
        if settings.basis == "stepwise"
        else "certified"
    )
    gap = "\u2003" * 3
    ticks = [tick for tick in _ROUND if frame.left <= tick <= frame.right]
    step = next((s for s in _ROUND if s >= (frame.top - frame.bottom) / 8), _ROUND[-1])
    heights = [
        at * step for at in range(math.ceil(frame.bottom / step), math.ceil(frame.top / step))
    ][:20]
    plot.update_layout(
        height=440,
        showlegend=False,
        margin={"l": 0, "r": 8, "t": 8, "b": 0},
        hovermode="closest",
        xaxis={
            "type": "log" if frame.log else "linear",
            "range": [frame.x(frame.left), frame.x(frame.right)],
            "title": f"← more private{gap}ε ({basis}){gap}less private →",
            "tickvals": ticks if frame.log and len(ticks) < 14 else None,
            "tickformat": "~g",
            "tickfont_size": 14,
            "ticks": "outside",
        },
        yaxis={
            "range": [frame.bottom, frame.top],
            "title": frame.metric.title + " (lower is better)" * (frame.metric.sign < 0),
            "tickvals": heights,
            "ticktext": [
                f"{100 * y:g}%" if frame.metric.percent else f"{abs(y):g}" for y in heights
            ],
            "tickfont_size": 14,
        },
    )
