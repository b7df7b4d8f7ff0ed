"""Four sites that hold different rows: their average, the best of them, and their pooled rows."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import planned_runs
import torch
from planned_runs import RUNG, Score
from planned_tasks import Task
from splits import Rows

import dpmerge

SITES = 4
# Round the pooled rate. A site has fewer rows, and so more noise and a lower best rate.
_RUNGS = range(-6, 3)


class Sites(NamedTuple):
    """Test accuracies, by seed."""

    best: list[float]
    average: list[float]
    pooled: list[float]


def compare(task: Task, epsilon: float, seeds: Sequence[int]) -> Sites:
    """The best site and the average each get the rate that validates best."""
    pooled = planned_runs.retrain(task, epsilon, seeds)
    rates = [pooled.rate * RUNG**rung for rung in _RUNGS]
    by_seed = [_scores(task, epsilon, rates, seed) for seed in seeds]
    best = [[max(at[:-1], key=lambda one: one.validation) for at in run] for run in by_seed]
    average = [[at[-1] for at in run] for run in by_seed]
    return Sites(_tuned(best), _tuned(average), [one.test for one in pooled.scores])


def _tuned(by_seed: list[list[Score]]) -> list[float]:
    at = np.mean([[one.validation for one in run] for run in by_seed], axis=0).argmax()
    return [run[at].test for run in by_seed]


def _scores(task: Task, epsilon: float, rates: Sequence[float], seed: int) -> list[list[Score]]:
    """By rate: each site's, and last that of their equal average."""

    def compute() -> list[list[Score]]:
        shares = zip(*(part.chunk(SITES) for part in task.data.train), strict=True)
        runs = [
            planned_runs.plain_runs(task, epsilon, rates, seed, (number, Rows(*rows)))
            for number, rows in enumerate(shares, 1)
        ]
        found = []
        for sites in zip(*runs, strict=True):
            average = [torch.stack(layers).mean(0) for layers in zip(*sites, strict=True)]
            found.append([planned_runs.score(task, run) for run in (*sites, average)])
        return found

    found = planned_runs.kept(task, ("sites", SITES, epsilon, rates, seed), compute)
    return [[Score(*one) for one in at] for at in found]


def certified(task: Task, epsilon: float, disjoint: bool) -> float:
    """What dpmerge certifies for the average, with or without being told of the parts."""
    sigma = planned_runs.sigma_for(epsilon, task.sample_rate, task.steps)
    rows = [
        f"site{n},{sigma},{task.sample_rate},{task.steps},{f'part{n}' * disjoint}"
        for n in range(SITES)
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "runs.csv").write_text("\n".join(["name,sigma,q,steps,part", *rows]))
        portfolio = dpmerge.load_portfolio(folder)
    merge = dpmerge.Merge("lc", [1] * SITES)
    return dpmerge.account(portfolio, merge, delta=planned_runs.DELTA).certified.epsilon
