"""One dataset, model and schedule, and the runs that it gives at any ε."""

import hashlib
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import dpsgd
import portfolios
import torch
from dpsgd import Checkpoints, Recipe
from splits import Splits
from torch import nn


@dataclass(frozen=True)
class Setting:
    name: str
    title: str
    data: Splits
    build: Callable[[], nn.Module]
    sample_rate: float
    steps: int
    inputs: tuple[float, float, float]  # each model's ε, rising
    targets: tuple[float, ...]
    seeds: int
    first_rate: float  # where the search for a learning rate begins
    columns: portfolios.Columns = field(default_factory=dict)
    # Slow runs are kept here. They are tuned at the first target only, and tuning is their seed 0.
    store: Path | None = None

    def recipe(self, epsilon: float, learning_rate: float) -> Recipe:
        sigma = portfolios.noise_for(epsilon, self.sample_rate, self.steps)
        return Recipe(sigma, self.sample_rate, self.steps, learning_rate)

    def run(self, recipe: Recipe, seed: int) -> Checkpoints:
        """The seed fixes the starting weights. The noise is fresh for each run."""
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            model = self.build()
        if self.store is None:
            return dpsgd.train(model, self.data.train, recipe)
        digest = hashlib.sha256(f"{recipe} {seed} {model}".encode())
        for tensor in self.data.train:
            digest.update(tensor.numpy())
        path = self.store / f"{self.name}-{digest.hexdigest()[:12]}.pt"
        if not path.exists():
            self.store.mkdir(parents=True, exist_ok=True)
            torch.save(dpsgd.train(model, self.data.train, recipe), path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
        return torch.load(path, weights_only=True)

    def learning_rates(self) -> dict[float, float]:
        """For each input's and each target's ε."""
        epsilons = sorted({*self.inputs, *self.targets})
        if self.store:
            return dict.fromkeys(epsilons, self._tuned(self.targets[0], self.first_rate))
        rates, rate = {}, self.first_rate
        for epsilon in epsilons:
            rates[epsilon] = rate = self._tuned(epsilon, rate)
        return rates

    def _tuned(self, epsilon: float, first: float) -> float:
        def accuracy(rate: float) -> float:
            model, (x, y) = self.build(), self.data.validation
            model.load_state_dict(self.run(self.recipe(epsilon, rate), 0)[self.steps])
            with torch.no_grad():
                score = (model(x).argmax(1) == y).float().mean().item()
            print(f"{self.title}: ε {epsilon:g}, rate {rate:g}: {score:.2%}", file=sys.stderr)
            return score

        return climb(accuracy, first)


def climb(score: Callable[[float], float], first: float) -> float:
    """Doubles or halves until neither helps, so the answer is never the edge of a grid."""
    seen: dict[float, float] = {}
    best, previous = first, math.nan
    while best != previous:
        around = (best, best / 2, best * 2)
        seen |= {rate: score(rate) for rate in around if rate not in seen}
        best, previous = max(around, key=seen.__getitem__), best
    return best
