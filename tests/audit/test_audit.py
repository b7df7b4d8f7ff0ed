import json
import math

import numpy as np
import oracles
import pytest
import torch
from helpers import account, arrays, decided, digits, portfolio, row, sgd_row
from pytest import approx
from scipy import stats
from torch import nn

import dpmerge
from dpmerge import InputError, Merge
from dpmerge_core.audit import bounds, membership
from dpmerge_core.audit.simulation import Simulation
from dpmerge_core.demos.mean_estimation import Releases
from dpmerge_core.merging.certified import attack_profile
from dpmerge_core.report import risks
from dpmerge_core.report.case import Case


def test_clopper_pearson():
    exact = stats.binomtest(7, 100).proportion_ci(0.95, "exact")
    assert (bounds.at_least(7, 100), bounds.at_most(7, 100)) == approx(tuple(exact))
    assert (bounds.at_least(0, 9), bounds.at_most(9, 9), bounds.round_down(2.999)) == (0, 1, 2.99)


def test_under_full_batch_the_attack_meets_the_certified_curve(tmp_path):
    models, merge = portfolio(tmp_path, sgd_row("a", 10, 1, 100)), Merge("lc", [1])
    found, certified = dpmerge.audit(models, merge), risks.of_merge(models, merge)
    for alarms, hits in zip(found.curve_alarms, found.curve_hits, strict=True):
        assert alarms < 0.005 or hits == approx(certified.rate(alarms), rel=0.04)
    assert 0.97 * oracles.gaussian(1) < found.gaussian_epsilon <= oracles.gaussian(1)
    assert 2.5 < found.epsilon < oracles.gaussian(1)


def test_it_exceeds_a_true_bound_no_more_often_than_its_confidence_allows(tmp_path):
    # At so large a δ the attack is nearly tight, so a flaw in the intervals would show.
    models, true = portfolio(tmp_path, sgd_row("a", 10, 1, 100)), oracles.gaussian(1, 0.05)
    found = [
        dpmerge.audit(models, Merge("lc", [1]), runs=20_000, seed=seed, delta=0.05)
        for seed in range(100)
    ]
    assert np.median([one.epsilon for one in found]) > 0.85 * true
    assert sum(one.epsilon > true for one in found) <= 5
    assert sum(one.gaussian_epsilon > true for one in found) <= 5


def test_it_catches_a_quarter_of_the_noise(tmp_path, cli):
    portfolio(tmp_path, sgd_row("a", 3.0))
    command = ("audit", tmp_path, "--method", "lc", "--weights", 1, "--json")
    (honest, out, _), (status, faulty, _) = cli(*command), cli(*command, "--noise-scale", 0.25)
    assert honest == 0 and 0.3 < json.loads(out)["audited"]["epsilon"] < 0.809
    assert status == 1 and json.loads(faulty)["audited"]["epsilon"] == approx(2.9, abs=0.3)


def test_the_amplifying_loss_beats_the_stepwise_figure(tmp_path):
    models = portfolio(tmp_path, sgd_row("a", 10, 1, 100), sgd_row("b", 80, 1, 100))
    result, merge = account(models), Merge("lc", [1, 1])
    linear, amplified = (
        dpmerge.audit(models, merge, adversary=name) for name in ("every-step", "amplifying")
    )
    assert (
        linear.epsilon
        < result.stepwise.epsilon
        < 2.4
        < amplified.epsilon
        < result.certified.epsilon
    )
    assert "too low for this loss" in amplified.verdict(result)
    assert (
        Case(decided(result), audit=amplified).own_audit
        and not Case(decided(account(models, "lc", [1, 2])), audit=amplified).own_audit
    )
    assert "not caught" in dpmerge.audit(models, merge, noise_scale=0.25).verdict(result)


@pytest.mark.parametrize("every", [1, 4])
def test_the_simulation_has_the_moments_of_the_steps_that_it_stands_for(tmp_path, every):
    rows = [
        sgd_row("p", 2, 0.1, 40),
        sgd_row("early", 3, 0.5, 8, parent="p", run_id="r", learning_rate=0.2),
        sgd_row("late", 3, 0.5, 20, parent="p", run_id="r", learning_rate=0.2),
    ]
    simulation = Simulation(
        portfolio(tmp_path, *rows), Merge("lc", [0, 3, 1]), "every-k", every, 1.0
    )
    absent, present = (
        10_000 * simulation.scores(side, 400_000, np.random.default_rng(side)) for side in (0, 1)
    )
    assert absent.var() == approx(
        40 * (2 / 0.1) ** 2 + (8 + 12 * 0.25**2) * (0.2 * 3 / 0.5) ** 2, rel=0.01
    )
    assert present.mean() == approx((40 + 0.2 * (8 + 12 * 0.25)) / every, abs=0.6)


@pytest.mark.parametrize("adversary", ["every-step", "every-k", "amplifying"])
@pytest.mark.parametrize("method", ["rs", "lc"])
def test_no_adversary_beats_a_certified_figure(tmp_path, method, adversary):
    models = portfolio(
        tmp_path,
        row("a", 2, 0.1, 50),
        row("b", 4, 0.2, 30, sampling="shuffle"),
        row("c", 3, 1, 1, parent="a"),
    )
    found = dpmerge.audit(models, Merge(method, [1, 2, 1]), adversary=adversary, runs=100_000)
    assert 0.1 < found.epsilon < account(models, method, [1, 2, 1]).certified.epsilon


def test_a_claim_cannot_be_simulated(tmp_path):
    with pytest.raises(InputError, match="only a claimed guarantee"):
        dpmerge.audit(portfolio(tmp_path, {"name": "a", "rho": 1}), Merge("lc", [1]))


def test_the_membership_test_passes_a_private_model_and_catches_false_metadata(tmp_path, trio):
    x, y, *outside = digits()
    honest = membership.attack(
        account(dpmerge.load_portfolio(trio)), arrays(tmp_path, x, y), arrays(tmp_path, *outside)
    )
    assert not honest.exceeds and (honest.fewest_hits <= honest.hits).all()
    torch.manual_seed(0)
    noise, labels, module = torch.randn(800, 600), torch.randint(10, (800,)), nn.Linear(600, 10)
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(noise[:400]), labels[:400]).backward()
        optimizer.step()
    torch.save(module.state_dict(), tmp_path / "a.pt")
    halves = [
        arrays(tmp_path, noise[part], labels[part]) for part in (slice(400), slice(400, None))
    ]
    assert (
        "metadata is false"
        in membership.attack(
            account(portfolio(tmp_path, row("a", 3, file="a.pt"))), *halves
        ).verdict
    )


def test_the_membership_test_refuses_one_sample_as_both_sides(tmp_path, trio):
    same = arrays(tmp_path, *digits()[2:])
    with pytest.raises(dpmerge.InputError, match="the same records"):
        membership.attack(account(dpmerge.load_portfolio(trio)), same, same)


def test_a_curve_above_the_bound_is_never_said_to_stay_under_it(trio):
    deltas = attack_profile(dpmerge.load_portfolio(trio), Merge("lc", [1, 0, 0]))
    alarms, hits, most_alarms, fewest_hits = np.array([[0.01], [0.2], [0.1], [0.02]])
    few = membership.Membership("it", alarms, hits, most_alarms, fewest_hits, alarms, hits, deltas)
    assert not few.exceeds and "above" in few.verdict and "stays under" not in few.verdict


def test_mean_estimation_matches_a_simulation():
    rng = np.random.default_rng(0)
    quiet, noisy = rng.normal(0, [[0.01], [0.05]], (2, 400_000))
    (by_lc, lc_error), (_, rs_error) = (
        Releases(1, 5).merged(method, 0.3) for method in ("lc", "rs")
    )
    assert lc_error == approx(((0.3 * quiet + 0.7 * noisy) ** 2).mean(), rel=0.01)
    assert rs_error == approx(
        (np.where(rng.random(400_000) < 0.3, quiet, noisy) ** 2).mean(), rel=0.01
    )
    assert by_lc.pld == approx(oracles.gaussian(1 / math.hypot(0.3, 3.5)), rel=1e-5)


def test_a_shuffled_epoch_that_was_only_begun_holds_the_canary(tmp_path):
    models = portfolio(tmp_path, row("a", 2, 0.003, 333, sampling="shuffle"))
    assert dpmerge.audit(models, Merge("lc", [1]), runs=10_000, noise_scale=0).epsilon > 5


def test_one_shot_releases_with_unlike_rates_are_not_pooled(tmp_path):
    rows = [
        {"name": n, "mechanism": "gaussian", "sigma": s, "clip": 1, "lr": lr}
        for n, s, lr in (("a", 2, 1), ("b", 10, 0.01))
    ]
    models = portfolio(tmp_path, *rows)
    assert not dpmerge.audit(models, Merge("lc", [1, 1])).exceeds(account(models))
