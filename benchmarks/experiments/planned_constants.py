"""How the plan's constants were chosen: on validation rows, with seeds that no result uses."""

from itertools import product

import command
import numpy as np
import planned_runs
import planned_tasks
import summary
from numpy.typing import NDArray
from planned_runs import EPSILONS, SEEDS, TUNED_AT
from planned_tasks import Task

from dpmerge_core.training.plan_schedule import Constants

OWN_SEEDS = (10, 11)
# Shares and powers of the travel: a wide grid, and a finer one round its best.
GRIDS = (((0.65, 0.8, 1.0), (0.8, 0.95, 1.1, 1.25)), ((0.9, 1.0, 1.15), (1.0, 1.05, 1.15)))


def gaps(task: Task, grid: list[Constants]) -> NDArray[np.float64]:
    """Planned less retrained, on the validation rows, by constants and then by ε."""
    retrained = {epsilon: planned_runs.retrain(task, epsilon, SEEDS) for epsilon in EPSILONS}
    plans = [planned_runs.plan_for(task, retrained[TUNED_AT].plain_rate, one) for one in grid]
    planned = [planned_runs.planned(task, plans, seed) for seed in OWN_SEEDS]
    ours = np.mean([[[s.validation for s in run] for run in runs] for runs in planned], axis=0)
    return ours - [np.mean([s.validation for s in one.scores]) for one in retrained.values()]


if __name__ == "__main__":
    file, out = command.folders(__doc__, "mnist.npz")
    tasks = list(planned_tasks.tasks(file.parent, out / "cache"))
    rows = []
    for shares, powers in GRIDS:
        grid = [Constants(*pair) for pair in product(shares, powers)]
        found = 100 * np.stack([gaps(task, grid) for task in tasks], axis=1)
        for constants, by_task in zip(grid, found, strict=True):
            cells = [f"{one.mean():+.2f} ({one.min():+.2f})" for one in (*by_task, by_task)]
            rows.append([*(f"{value:g}" for value in vars(constants).values()), *cells])
    print("Planned less retrained, in points: the mean over ε, and the worst in brackets.\n")
    print(summary.table(["Share", "Power", "Steps", *(t.title for t in tasks), "All"], rows))
