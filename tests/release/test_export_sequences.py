"""Sequences of exports over a hidden family tree, from tables that may be wrong about it.

All runs are full-batch, so that a set of steps has a closed form: its RDP at α is α·Σ 1/(2σ²).
"""

import itertools
import math
import os
import random
from dataclasses import dataclass
from types import SimpleNamespace

import oracles
import pytest
from helpers import ledger_state, portfolio, row, save
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from releasing import DATASET, spent

import dpmerge
from dpmerge import Merge, ledger

# Most blocks of steps are alike, so only the bookkeeping can tell two of them apart.
SIGMAS, BLOCK = (40, 40, 40, 60), 10
pytestmark = pytest.mark.slow
ROUNDS = int(os.environ.get("DPMERGE_FUZZ_ROUNDS", 40)) // 2


@dataclass(frozen=True)
class Truth:
    cells: dict
    blocks: frozenset  # each is (a name, σ)
    parent: str | None = None  # a row that a table must list with it
    sound: bool = True  # whether the tables behind its certificates were true


def mu_squared(blocks):
    return sum(BLOCK / sigma**2 for _, sigma in blocks)


class Team:
    def __init__(self, folder, chance):
        self.folder, self.chance, self.numbers = folder, chance, itertools.count()
        self.models, self.released, self.exposed, self.revealed = {}, set(), set(), frozenset()
        self.order = ledger_state().find(DATASET).budget.order
        for _ in range(3):
            self.train(chance.choice([None, None, *self.models]))

    def train(self, parent):
        """A run of one to three checkpoints."""
        run, sigma = f"r{next(self.numbers)}", self.chance.choice(SIGMAS)
        above = self.models[parent] if parent else Truth({}, frozenset())
        blocks = above.blocks
        if parent and "steps" not in above.cells:
            cell, parent = f"{parent}/public/certificate.json", None
        else:
            cell = parent or ""
        for at in range(1, self.chance.randint(1, 3) + 1):
            name = f"{run}-{at}"
            save(self.folder / f"{name}.pt", seed=next(self.numbers))
            blocks |= {(name, sigma)}
            cells = row(name, sigma, 1, at * BLOCK, file=f"{name}.pt", run_id=run, parent=cell)
            self.models[name] = Truth(cells, blocks, parent, above.sound)

    def true_table(self, chosen, complete):
        trained = [name for name, one in self.models.items() if "steps" in one.cells]
        names = [*chosen, *(n for n in trained if complete or self.chance.random() < 0.4)]
        for name in names:
            names += filter(None, [self.models[name].parent])
        rows = {name: self.models[name].cells | {"dataset": DATASET} for name in names}
        for name in sorted(rows.keys() - set(chosen)):
            if not complete and self.chance.random() < 0.25:
                rows[name]["file"] = ""
        return rows

    def mistaken(self, rows, chosen):
        rows, chance = {name: dict(cells) for name, cells in rows.items()}, self.chance
        trained = [name for name, cells in rows.items() if "steps" in cells]
        for _ in range(chance.randint(1, 3) * bool(trained)):
            one, other = rows[chance.choice(trained)], rows[chance.choice(trained)]
            slip = chance.choice(["run_id", "parent", "no parent", "steps", "noise_multiplier"])
            if slip == "run_id":
                one.update(run_id=other["run_id"], parent=other["parent"])
            elif slip in ("parent", "no parent"):
                one.update(run_id="", parent=other["name"] * (slip == "parent"))
            elif one["name"] not in chosen:
                one[slip] = chance.choice(SIGMAS if slip != "steps" else [5, 10, 20, 30, 50])
        return rows

    def export(self, chosen, method="lc", *, wrong=False, complete=False):
        rows = self.true_table(chosen, complete)
        listed = list((self.mistaken(rows, chosen) if wrong else rows).values())
        self.chance.shuffle(listed)
        try:
            found = portfolio(self.folder, *listed)
        except dpmerge.InputError as error:
            # A table that contradicts itself, or has a checkpoint beside its own export.
            if wrong or "hold the same weights" in str(error):
                return
            raise
        name, before = f"v{next(self.numbers)}", spent()
        merge = Merge(method, [(n in chosen) * self.chance.uniform(1, 2) for n in found.names])
        release = dpmerge.export(
            found, merge, self.folder / name, report=False, acknowledge=["changed-metadata"]
        )
        shipped = [release.drawn] if release.drawn else chosen
        blocks = frozenset().union(*(self.models[one].blocks for one in shipped))
        sound = not wrong and all(self.models[one].sound for one in chosen)
        if sound:
            assert release.released_model.pld >= 0.999 * oracles.gaussian(mu_squared(blocks) ** 0.5)
        if release.drawn:
            self.check_draw(found, merge, spent() - before, release, sound, complete)
        self.revealed |= blocks
        self.released |= {one for one in shipped if "steps" in self.models[one].cells}
        by_name = dict(zip(found.names, found.models, strict=True))
        self.exposed |= {one for n in shipped for one in (n, *by_name[n].ancestors)}
        cells = {"name": name, "file": f"{name}/public/model.pt"}
        self.models[name] = Truth(cells, blocks, sound=sound)

    def renyi(self, mus, chances=(1,)):
        terms = (math.exp((self.order - 1) * self.order * mu / 2) for mu in mus)
        mixed = sum(chance * term for chance, term in zip(chances, terms, strict=True))
        return math.log(mixed) / (self.order - 1)

    def check_draw(self, found, merge, charge, release, sound, complete):
        models, chances = merge.chosen(found)
        # By the table, no earlier export can have paid for runs outside these.
        paid = {run.key for m in found.models if m.name in self.exposed for run in m.steps}
        paid |= {run.key for m in found.models for run in m.steps if hasattr(run.key, "spellings")}
        new = ([p for run in m.steps if run.key not in paid for p in run.phases] for m in models)
        mus = [sum(p.steps / p.noise_multiplier**2 for p in phases) for phases in new]
        assert charge >= 0.999 * self.renyi(mus, chances) - 1e-12
        truths = [self.models[model.name].blocks for model in models]
        if sound:
            least = oracles.gaussian(min(map(mu_squared, truths)) ** 0.5)
            assert release.certified.pld >= 0.999 * least
        if complete:
            owed = [mu_squared(blocks - self.revealed) for blocks in truths]
            assert charge == approx(self.renyi(owed, chances), abs=1e-12)

    def play(self, methods, mistakes=0.0, complete=False):
        for _ in range(8):
            if self.chance.random() < 0.25:
                self.train(self.chance.choice(list(self.models)))
            chosen = self.chance.sample(list(self.models), self.chance.randint(1, 3))
            wrong = self.chance.random() < mistakes
            self.export(chosen, self.chance.choice(methods), wrong=wrong, complete=complete)
            yield


def sequences(test):
    @settings(max_examples=ROUNDS)
    @given(seed=st.integers(0, 2**32))
    def played(tmp_path_factory, seed):
        chance, folder = random.Random(seed), tmp_path_factory.mktemp("team")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DPMERGE_HOME", str(folder / "home"))
            draws = SimpleNamespace(SystemRandom=lambda: chance)
            patch.setattr("dpmerge_core.release.export.secrets", draws)
            ledger.register(DATASET, epsilon=30)
            test(Team(folder, chance))

    return played


@sequences
def test_once_the_tables_are_corrected_no_step_is_unpaid(team):
    list(team.play(["lc"], mistakes=0.7))
    for name in sorted(team.released):
        team.export([name])
    assert spent() >= (1 - 1e-9) * team.renyi([mu_squared(team.revealed)])


@sequences
def test_true_and_complete_tables_are_charged_exactly(team):
    for _ in team.play(["lc"], complete=True):
        assert spent() == approx(team.renyi([mu_squared(team.revealed)]), abs=1e-12)


@sequences
def test_a_draw_from_true_and_complete_tables_is_charged_its_mixture(team):
    assert len(list(team.play(["lc", "rs", "rs"], complete=True))) == 8


@sequences
def test_a_draw_from_any_table_is_charged_at_least_that_tables_mixture(team):
    assert len(list(team.play(["lc", "rs", "rs"], mistakes=0.5))) == 8
