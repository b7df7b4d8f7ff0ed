"""Both frontiers as a table, with each point's own figures."""

from dpmerge_core import merge as merging
from dpmerge_core import spreadsheet
from dpmerge_core.frontier import combination, selection
from dpmerge_core.frontier.measures import Epsilon
from dpmerge_core.models.scoring import Scorer
from dpmerge_core.release import history


def as_csv(scorer: Scorer, delta: float, basis: str) -> bytes:
    portfolio, metric = scorer.portfolio, scorer.metric
    figures = ["certified_epsilon", "certified_pld", "certified_rdp", "stepwise_estimate"]
    rows: list[list[object]] = [
        ["method", "delta", *figures, metric.key, *(f"weight {name}" for name in portfolio.names)]
    ]
    for point in (
        *combination.frontier(scorer, Epsilon(delta, basis)),
        *selection.frontier(scorer, Epsilon(delta)),
    ):
        instead = history.in_place_of_a_draw(portfolio, point.merge, delta)
        certified = merging.certified_figure(portfolio, (*instead, point.merge)[0], delta)
        stepwise = merging.stepwise_figure(portfolio, point.merge, certified, delta)
        found = [certified.epsilon, certified.pld, certified.rdp, stepwise.epsilon]
        rows.append(
            [point.merge.method, delta, *found, metric.sign * point.score, *point.merge.weights]
        )
    return spreadsheet.to_csv(rows)
