"""The Pareto plot: privacy across, the score up. The browser lays the star over it."""

import html
import json
import math
from collections.abc import Mapping
from dataclasses import replace

import plotly.graph_objects as go

from dpmerge_core.common.display import show_epsilon
from dpmerge_core.formats.workspace import Settings
from dpmerge_core.frontier import Point, combination, selection
from dpmerge_core.frontier.measures import Epsilon
from dpmerge_core.ledger.state import LedgerState
from dpmerge_core.merging.certified import certified_figure
from dpmerge_core.merging.evaluation import Evaluation
from dpmerge_core.merging.merge import Merge
from dpmerge_core.release import draws
from dpmerge_core.scoring.scorer import Scorer
from dpmerge_ui.merge.plot_labels import (
    Frame,
    frame_around,
    label,
    name_curve,
    name_dashed,
    name_models,
)

# Okabe and Ito's blue and orange, shaded to read on each background.
COLOURS = {"lc": "#0072B2", "rs": "#C77700"}
_INK = "#262730"
DARK = {COLOURS["lc"]: "#56B4E9", COLOURS["rs"]: "#E69F00", _INK: "#FAFAFA"}
_NAMES = {"lc": "Best average (LC)", "rs": "Best random pick (RS)"}
_ROUND = [m * 10.0**e for e in range(-4, 10) for m in (1, 2, 5)]


def figure(
    scorer: Scorer,
    settings: Settings,
    evaluation: Evaluation | None,
    pins: Mapping[str, Evaluation],
    ledger: LedgerState,
) -> go.Figure | None:
    """None where no model has both an ε and a score."""
    delta, basis, method = settings.delta, settings.basis, settings.method
    singles = selection.singles(scorer, Epsilon(delta))
    if not singles:
        return None
    curves = {
        "lc": combination.frontier(scorer, Epsilon(delta, basis))
        if combination.searches(scorer)
        else [],
        "rs": selection.frontier(scorer, Epsilon(delta)),
    }
    drawn = draws.caveat(scorer.portfolio, [point.merge for point in curves["rs"]], ledger)
    caveats = {"lc": ", step-wise" * (basis == "stepwise"), "rs": drawn}
    by_rdp = Epsilon(delta, basis if method == "lc" else "certified", "rdp")
    dashed = (
        (combination if method == "lc" else selection).frontier(scorer, by_rdp)
        if curves[method]
        else []
    )
    star = _point(evaluation, basis) if evaluation else None
    pinned = {name: point for name, one in pins.items() if (point := _point(one, basis))}
    shown = [
        *singles,
        *curves["lc"],
        *curves["rs"],
        *dashed,
        *pinned.values(),
        *filter(None, [star]),
    ]
    frame = frame_around([(p.price, p.score) for p in shown], settings.target, scorer.metric, delta)

    plot = go.Figure()
    _shade(plot, frame, settings.target, _INK)
    _curve(plot, frame, scorer, dashed, method, "dash", " by RDP" + caveats[method])
    for name in ("rs", "lc"):
        _curve(plot, frame, scorer, curves[name], name, "solid", caveats[name])
    _markers(plot, frame, scorer, singles, {"size": 10, "color": _INK})
    inputs = [(p.merge.chosen(scorer.portfolio)[0][0].name, p.price, p.score) for p in singles]
    taken = name_models(plot, frame, inputs, _INK)
    taken += [(frame.across(star.price) - 0.06, frame.up(star.score) + 0.05)] if star else []
    for name, point in pinned.items():
        _markers(
            plot,
            frame,
            scorer,
            [point],
            {"size": 13, "symbol": "diamond-open", "color": _INK, "line_width": 2},
            ", step-wise" * (basis == "stepwise" and point.merge.method == "lc"),
        )
        label(
            plot,
            frame,
            point.price,
            point.score,
            html.escape(name),
            _INK,
            xanchor="left",
            yanchor="top",
            xshift=6,
            yshift=-3,
        )
        taken.append((frame.across(point.price) + 0.04, frame.up(point.score) - 0.04))
    if dashed:
        name_dashed(plot, frame, dashed, COLOURS[method], taken)
    for name, points in curves.items():
        text = _NAMES[name] + caveats[name]
        if points:
            others = [line for line in (*curves.values(), dashed) if line and line is not points]
            name_curve(plot, frame, points, name == "lc", text, COLOURS[name], taken, others)
    _axes(plot, frame, settings)
    return plot


def _point(evaluation: Evaluation, basis: str) -> Point | None:
    if evaluation.score is None or not evaluation.certified.finite:
        return None
    stepwise = basis == "stepwise" and evaluation.stepwise.finite
    shown = evaluation.stepwise if stepwise else evaluation.certified
    return Point(shown.epsilon or 0.0, evaluation.score.value, evaluation.merge)


def _clickable(
    frame: Frame, scorer: Scorer, points: list[Point], by: str = ""
) -> dict[str, object]:
    def hover(point: Point) -> str:
        certified = ""
        if "step-wise" in by:
            figure = certified_figure(scorer.portfolio, point.merge, frame.delta)
            certified = f"<br>Certified ε {show_epsilon(figure.epsilon)}"
        merge = html.escape(point.merge.describe(scorer.portfolio), quote=False)
        return (
            f"{merge}<br>{frame.metric.show(point.score)} at ε "
            f"{show_epsilon(point.price)}{by}{certified}"
        )

    def what_to_load(merge: Merge) -> str:
        """A single model leaves the method as it is."""
        return json.dumps([merge.method if max(merge.weights) < 1 else None, merge.weights])

    return {
        "x": [point.price for point in points],
        "y": [point.score for point in points],
        "hoverinfo": "text",
        "hovertext": list(map(hover, points)),
        "customdata": [what_to_load(point.merge) for point in points],
    }


def _markers(
    plot: go.Figure,
    frame: Frame,
    scorer: Scorer,
    points: list[Point],
    marker: dict[str, object],
    by: str = "",
) -> None:
    plot.add_scatter(mode="markers", marker=marker, **_clickable(frame, scorer, points, by))


def _curve(
    plot: go.Figure,
    frame: Frame,
    scorer: Scorer,
    points: list[Point],
    method: str,
    dash: str,
    by: str,
) -> None:
    if not points:
        return
    solid = dash == "solid"
    plot.add_scatter(
        mode="lines+markers" if solid and method == "lc" else "lines",
        marker={"size": 7},
        # No average between two measured ones is claimed, so LC is a staircase.
        line={
            "color": COLOURS[method],
            "dash": dash,
            "width": 3 if solid else 1.5,
            "shape": "hv" if method == "lc" else "linear",
        },
        **_clickable(frame, scorer, [*points, replace(points[-1], price=frame.right * 1.1)], by),
    )


def _shade(plot: go.Figure, frame: Frame, target: float, ink: str) -> None:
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
    label(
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


def _axes(plot: go.Figure, frame: Frame, settings: Settings) -> None:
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
        template="none",
        paper_bgcolor="rgba(0,0,0,0)",
        plot_bgcolor="rgba(0,0,0,0)",
        font={"color": _INK, "size": 14},
        showlegend=False,
        margin={"l": 64, "r": 8, "t": 8, "b": 48},
        hovermode="closest",
        xaxis={
            "type": "log" if frame.log else "linear",
            "range": [frame.x(frame.left), frame.x(frame.right)],
            "title": f"← more private{gap}ε ({basis}){gap}less private →",
            "tickvals": ticks if frame.log and len(ticks) < 14 else None,
            "tickformat": "~g",
            "ticks": "outside",
            "showgrid": False,
            "zeroline": False,
        },
        yaxis={
            "range": [frame.bottom, frame.top],
            "title": frame.metric.title + " (lower is better)" * (frame.metric.sign < 0),
            "tickvals": heights,
            "ticktext": [
                f"{100 * y:g}%" if frame.metric.percent else f"{abs(y):g}" for y in heights
            ],
            "gridcolor": "rgba(128,128,128,0.2)",
            "zeroline": False,
            "automargin": True,
            "ticklabelstandoff": 6,
        },
    )
