import pytest
from helpers import DELTA, account, portfolio, row
from pytest import approx
from scipy import optimize

import dpmerge
from dpmerge_core.accounting import pld
from dpmerge_core.frontier.best import find_best
from dpmerge_core.frontier.combination import Combination
from dpmerge_core.frontier.selection import Selection
from dpmerge_core.models.scoring import Scorer


def advice(scorer, target):
    return find_best(
        scorer, Combination(scorer, DELTA), Selection(scorer, DELTA), target, "certified"
    )


@pytest.fixture
def stated(tmp_path):
    rows = [row("a", 3.0, accuracy=0.7), row("b", 1.5, accuracy=0.8), row("c", 0.9, accuracy=0.9)]
    return Scorer(portfolio(tmp_path, *rows), None)


@pytest.mark.parametrize("target", [1.0, 1.9, 3.0, 4.7])
def test_the_best_selection_solves_the_linear_programme(stated, target):
    selection = Selection(stated, DELTA)
    loads = [
        [pld.profile(cost)(target)[side] / DELTA for cost in selection.costs] for side in (0, 1)
    ]
    solved = optimize.linprog(-selection.accuracies, loads, [1, 1], [[1, 1, 1]], [1])
    point = selection.best_certified(target)
    assert point.accuracy == approx(-solved.fun, abs=5e-4)
    assert account(stated.portfolio, "rs", point.merge.weights).certified.pld <= target


def test_the_rdp_curve_holds_under_rdp(stated):
    points = Selection(stated, DELTA).frontier("rdp")
    assert len(points) > 20
    for point in points:
        assert account(stated.portfolio, "rs", point.merge.weights).certified.rdp <= point.epsilon


def test_find_best_may_say_unmerged_or_unreachable(stated):
    assert advice(stated, 2.5).message.startswith("Ship b unmerged")
    assert advice(stated, 4.8).merge.method == "rs"
    assert advice(stated, 0.1).merge is None
    assert "0.809" in advice(stated, 0.1).message


@pytest.mark.parametrize("basis", ["certified", "stepwise"])
def test_every_lc_frontier_point_is_real(trio, basis):
    models, data = dpmerge.load_portfolio(trio), dpmerge.load_validation(trio / "validation.csv")
    points = Combination(Scorer(models, data), DELTA).frontier(basis)
    assert any(max(point.merge.weights) < 1 for point in points)
    for point in points:
        result = dpmerge.account(models, point.merge, validation=data)
        assert (getattr(result, basis).epsilon, result.accuracy) == (point.epsilon, point.accuracy)
