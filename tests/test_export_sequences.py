"""Random sequences of exports, against a record of the steps that each model truly holds."""

import itertools
import random
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import oracles
import pytest
from helpers import portfolio, row, save
from hypothesis import given
from hypothesis import strategies as st
from releasing import DATASET, spent

import dpmerge
from dpmerge import Merge, ledger
from dpmerge_core.ledger import books

# Every block of steps is alike, so only the bookkeeping can tell two of them apart.
SIGMA, RATE, BLOCK = 2.0, 0.02, 200


@dataclass(frozen=True)
class Truth:
    cells: dict
    blocks: frozenset[str]
    needs: tuple[str, ...] = ()  # the rows of its ancestors


@cache
def true_epsilon(blocks):
    return oracles.pld((SIGMA, RATE, blocks * BLOCK))


class Team:
    """Trains, fine-tunes and exports, and fills in every table honestly."""

    def __init__(self, folder, chance):
        self.folder, self.chance, self.models = folder, chance, {}
        self.revealed, self.owed, self.numbers = set(), 0, itertools.count()
        self.train("a", {"a"}, run_id="r")
        self.train("b", {"b"})
        self.train("later", {"a", "later"}, ("a",), run_id="r", steps=2 * BLOCK)
        self.train("branch", {"a", "branch"}, ("a",), run_id="r", steps=2 * BLOCK)

    def train(self, name, blocks, needs=(), steps=BLOCK, **cells):
        save(self.folder / f"{name}.pt", seed=next(self.numbers))
        cells = row(name, SIGMA, RATE, steps, file=f"{name}.pt", **cells)
        self.models[name] = Truth(cells, frozenset(blocks), needs)

    def fine_tune(self, parent):
        name, above = f"tuned{next(self.numbers)}", self.models[parent]
        exported = "steps" not in above.cells
        needs = () if exported else (parent, *above.needs)
        self.train(name, above.blocks | {name}, needs, parent=parent)

    def described(self, name, chosen, in_run):
        """Of a's continuations, one at most is called its later checkpoint, and others children."""
        cells = self.models[name].cells
        if name in {"later", "branch"} - {in_run}:
            cells = cells | {"run_id": "", "parent": "a", "steps": BLOCK}
        if "steps" in cells and name not in chosen and self.chance.random() < 0.2:
            cells = cells | {"file": ""}
        return cells

    def loaded(self, rows):
        """None where a checkpoint is listed beside its own export."""
        try:
            return portfolio(self.folder, *rows)
        except dpmerge.InputError as error:
            if "hold the same weights" in str(error):
                return None
            raise

    def export(self, chosen, beside, method):
        needed = (row for name in (*chosen, *beside) for row in (name, *self.models[name].needs))
        names = list(dict.fromkeys(needed))
        self.chance.shuffle(names)
        in_run = self.chance.choice(["later", "branch"])
        rows = [self.described(name, chosen, in_run) | {"dataset": DATASET} for name in names]
        if (found := self.loaded(rows)) is None:
            return
        merge = Merge(method, [float(name in chosen) for name in names])
        outcomes = [self.models[name].blocks for name in chosen]
        if method == "lc":
            outcomes = [frozenset().union(*outcomes)]
        name = f"v{next(self.numbers)}"
        # Steps that were once counted twice, in doubt, make the right figure look like a change.
        release = dpmerge.export(
            found, merge, self.folder / name, report=False, acknowledge=["changed-metadata"]
        )
        blocks = self.models[release.drawn].blocks if release.drawn else outcomes[0]
        assert release.released_model.pld >= 0.998 * true_epsilon(len(blocks))
        assert release.certified.pld >= 0.998 * true_epsilon(min(map(len, outcomes)))
        self.owed += min(len(one - self.revealed) for one in outcomes)
        self.revealed |= blocks
        self.models[name] = Truth({"name": name, "file": f"{name}/public/model.pt"}, blocks)


@given(st.integers(0, 2**32))
def test_no_sequence_of_exports_loses_a_step(tmp_path_factory, seed):
    chance, folder = random.Random(seed), tmp_path_factory.mktemp("team")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DPMERGE_HOME", str(folder / "home"))
        secrets = SimpleNamespace(
            token_hex=lambda size: chance.randbytes(size).hex(), SystemRandom=lambda: chance
        )
        patch.setattr("dpmerge_core.release.registry.secrets", secrets)
        ledger.register(DATASET, epsilon=100)
        team = Team(folder, chance)
        account = books.current().find(DATASET).accounts[""]
        one_block = oracles.rdp_at(account.budget.order, (SIGMA, RATE, BLOCK))
        for _ in range(10):
            if chance.random() < 0.3:
                team.fine_tune(chance.choice(list(team.models)))
            listed = chance.sample(list(team.models), chance.randint(1, 4))
            cut = chance.randint(1, len(listed))
            team.export(listed[:cut], listed[cut:], chance.choice(["lc", "lc", "rs"]))
            assert spent() >= 0.999 * team.owed * one_block
