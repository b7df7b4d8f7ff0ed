"""The best merge within a limit, or the most private one that reaches a score."""

import math
from dataclasses import replace

from dpmerge_core.frontier import Point, combination, retraining, selection
from dpmerge_core.frontier.measures import Measure
from dpmerge_core.frontier.solution import Solution
from dpmerge_core.merging.evaluation import evaluate, score_of
from dpmerge_core.merging.merge import Merge
from dpmerge_core.portfolio.model import Model
from dpmerge_core.scoring import Unscorable, scores
from dpmerge_core.scoring.scorer import Scorer
from dpmerge_core.scoring.scores import Score

# A gain below this is none, even where the table gives no interval.
_LEAST_GAIN = 0.001


def most_accurate(
    scorer: Scorer, measure: Measure, limit: float, method: str | None = None
) -> Solution:
    """`method` keeps to 'rs' or 'lc'. A single model counts as either."""
    point = _best(scorer, measure, limit, method)
    if reachable := point is not None:
        return _solution(scorer, measure, point, limit, method, reachable=reachable)
    nearest = min(_known(scorer, measure, method), key=lambda p: p.price, default=None)
    return _solution(scorer, measure, nearest, limit, method, reachable=False)


def most_private(
    scorer: Scorer, measure: Measure, score: float, method: str | None = None
) -> Solution:
    """`score` is in the metric's own terms: an accuracy to reach, or an RMSE to stay under."""
    wanted, known = scorer.metric.sign * score - 1e-12, _known(scorer, measure, method)
    enough = [point for point in known if point.score >= wanted]
    if not enough and known:
        # The sweep is coarser than the search.
        enough = [p for p in [_best(scorer, measure, 1e9, method)] if p and p.score >= wanted]
    if not enough:
        nearest = max(known, key=lambda point: (point.score, -point.price), default=None)
        limit = nearest.price if nearest else 1.0
        return replace(
            _solution(scorer, measure, nearest, limit, method, reachable=False), required=score
        )
    point = min(enough, key=lambda point: point.price)
    if method != "lc":
        point = min([point, *_least_selection(scorer, measure, wanted)], key=lambda p: p.price)
    if method != "rs" and measure.basis == "stepwise":
        low = max((p.price for p in known if p.price < point.price), default=point.price)
        for _ in range(3 if low < point.price else 0):
            found = _best(scorer, measure, middle := (low + point.price) / 2, "lc")
            low, point = (low, found) if found and found.score >= wanted else (middle, point)
    return replace(
        _solution(scorer, measure, point, point.price, method, reachable=True), required=score
    )


def _known(scorer: Scorer, measure: Measure, method: str | None) -> list[Point]:
    return (selection.singles if method == "rs" else combination.frontier)(scorer, measure)


def _least_selection(scorer: Scorer, measure: Measure, wanted: float) -> list[Point]:
    enough = [p.price for p in selection.singles(scorer, measure) if p.score >= wanted]
    low, high, found = 0.0, min(enough, default=0.0), []
    while high - low > 1e-4 * high:
        point = selection.best(scorer, measure, middle := (low + high) / 2)
        if point and point.score >= wanted:
            high, found = middle, [point]
        else:
            low = middle
    return found


def _best_single(scorer: Scorer, measure: Measure, limit: float) -> Point | None:
    within = (point for point in selection.singles(scorer, measure) if point.price <= limit)
    return max(within, key=lambda point: (point.score, -point.price), default=None)


def _best(scorer: Scorer, measure: Measure, limit: float, method: str | None) -> Point | None:
    best = single = _best_single(scorer, measure, limit)
    if method != "lc" and single and (lottery := selection.best(scorer, measure, limit)):
        # A lottery risks an over-target model, so unasked it must gain more than the noise.
        noise = max(score_of(scorer, single.merge).margin or 0.0, _LEAST_GAIN)
        best = lottery if lottery.score - single.score > (0 if method else noise) else single
    for search in combination.searches(scorer) if method != "rs" else ():
        found = search.best(measure, limit)
        if found and max(found.merge.weights) < 1:
            ours = _on_half(scorer, found.merge, 0)
            theirs = best and _on_half(scorer, best.merge, 0)
            if not ours or not theirs or ours.value > theirs.value:
                average = Point(found.price, score_of(scorer, found.merge).value, found.merge)
                # Unasked, it is not offered where the screen would show it to be the worse one.
                best = average if method or not best or average.score > best.score else best
    return best


def _on_half(scorer: Scorer, merge: Merge, half: int) -> Score | None:
    """The score on the tuning half (0) or the held-out one (1), where there is one."""
    models, weights = merge.chosen(scorer.portfolio)
    if not set(models) <= scorer.measured().keys() or not len(rows := scorer.halves[half]):
        return None
    try:
        if merge.method == "lc":
            return scorer.metric.of(scorer.predictions(models, weights).part(rows))
        each = [scorer.predictions((model,), (1.0,)).part(rows) for model in models]
        return scores.expected(list(map(scorer.metric.of, each)), weights)
    except Unscorable:
        return None


def _solution(
    scorer: Scorer,
    measure: Measure,
    point: Point | None,
    limit: float,
    method: str | None,
    *,
    reachable: bool,
) -> Solution:
    portfolio = scorer.portfolio
    single = _best_single(scorer, measure, max(limit, point.price) if point else limit)
    model = single.merge.chosen(portfolio)[0][0] if single else None
    new_run = retraining.new_run(_like(scorer, model), measure, limit)
    found = Solution(scorer, measure, limit, reachable, new_run, best_single=model)
    if point is None:
        return found
    merge, alone = point.merge, max(point.merge.weights) == 1
    if alone:
        merge = Merge(method or "lc", merge.weights)
    evaluation = evaluate(portfolio, merge, delta=measure.delta, validation=scorer.validation)
    held_out = _on_half(scorer, merge, 1) if merge.method == "lc" and not alone else None
    ours = held_out or score_of(scorer, merge)
    theirs = single and (
        _on_half(scorer, single.merge, 1) if held_out else score_of(scorer, single.merge)
    )
    gain = scores.gain(ours, theirs) if theirs and not alone else None
    noise = math.inf
    if gain and theirs:
        noise = max(
            (theirs if merge.method == "rs" else gain).margin or 0.0,
            _LEAST_GAIN * scorer.metric.percent,
        )
    return replace(
        found, evaluation=evaluation, price=point.price, held_out=held_out, gain=gain,
        within_noise=bool(gain and gain.value <= noise),
    )  # fmt: skip


def _like(scorer: Scorer, model: Model | None) -> Model | None:
    known = (m for m in (model, *scorer.portfolio.models) if m and m.run and m.run.phases)
    return next(known, model)
