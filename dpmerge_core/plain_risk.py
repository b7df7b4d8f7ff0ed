"""A merge's risk, in people and not in ε."""

import math

from dpmerge_core import merge as merging
from dpmerge_core.accounting import risk
from dpmerge_core.merge import Merge
from dpmerge_core.portfolio.values import Portfolio

CROWD = 1000


def of_crowd(chance: float) -> int:
    """Rounded up."""
    return min(math.ceil(round(CROWD * chance, 9)), CROWD)


def sentence(portfolio: Portfolio, merge: Merge) -> str:
    outcomes = merging.certified_outcomes(portfolio, merge)
    hits = risk.hit_rate(risk.deltas(*outcomes), 0.01) if outcomes else 1.0
    return (
        f"Of {CROWD:,} {portfolio.protected}s in the data, the best attack recognises at most "
        f"{of_crowd(hits):,}; guessing gets {of_crowd(0.01)}."
    )
