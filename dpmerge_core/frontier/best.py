"""'Find best': the most accurate frontier point within a target, explained in a sentence."""

from dataclasses import dataclass

from dpmerge_core import merge as merging
from dpmerge_core.evaluation import best_single, score_of
from dpmerge_core.frontier.combination import Combination
from dpmerge_core.frontier.selection import Selection
from dpmerge_core.merge import Merge
from dpmerge_core.messages import listing, show_epsilon
from dpmerge_core.models import scores
from dpmerge_core.models.scoring import Scorer


@dataclass(frozen=True)
class Advice:
    merge: Merge | None
    message: str


def find_best(scorer: Scorer, lc: Combination, rs: Selection, target: float, basis: str) -> Advice:
    portfolio, delta = scorer.portfolio, lc.delta
    if not scorer.singles():
        return Advice(
            None, "There are no accuracies to compare. Add validation data, or an accuracy column."
        )
    averages = [point for point in lc.frontier(basis) if point.epsilon <= target]
    single = best_single(scorer, target, delta)
    options = [*averages[-1:], *filter(None, [rs.best_certified(target)])]
    if not options:
        least = min((point.epsilon for point in lc.frontier(basis)), default=None)
        nearest = (
            f" The most private option has ε {show_epsilon(least)}." if least is not None else ""
        )
        return Advice(
            None,
            f"Nothing here reaches ε {target:g}.{nearest} Raise the target, or train "
            "with more noise.",
        )
    options.sort(key=lambda point: -point.accuracy)
    if single is None:
        return Advice(
            options[0].merge,
            f"{_doing(scorer, options[0].merge)} No single model is within the target.",
        )
    model, alone = single
    for point in options:
        gain = scores.gain(score_of(scorer, point.merge), alone)
        # A lottery risks an over-target model, so its gain must exceed the score's own noise.
        noise = max(alone.margin or 0.0, 0.001) if point.merge.method == "rs" else 0.0
        if gain.value > noise + 1e-12:
            doubt = (
                ", which is within the validation noise" if gain.value <= (gain.margin or 0) else ""
            )
            return Advice(
                point.merge,
                f"{_doing(scorer, point.merge)} That gains "
                f"{scorer.metric.show_size(gain.value)}{' points' * scorer.metric.percent} over "
                f"{model.name} alone{doubt}.",
            )
    return Advice(
        merging.merge_of(portfolio, "lc", {model: 1.0}),
        f"Ship {model.name} unmerged: no merge within the target is measurably better.",
    )


def _doing(scorer: Scorer, merge: Merge) -> str:
    names = listing(model.name for model in merge.chosen(scorer.portfolio)[0])
    return f"Average {names}." if merge.method == "lc" else f"Pick at random between {names}."
