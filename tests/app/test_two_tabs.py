"""Random use of two tabs, against a plain model of what should be saved."""

import os
import random
import sys
from contextlib import ExitStack

import pytest
from browsing import (
    delete_row,
    expect,
    go,
    server,
    settle,
    type_cell,
    upload,
    visitor,
    workspace_of,
)  # fmt: skip

pytestmark = pytest.mark.slow
MOVES = int(os.environ.get("DPMERGE_FUZZ_ROUNDS", 40)) // 2
COLUMNS = ("noise_multiplier", "steps")
QUESTIONS = {"title": "Name of the project", "controller": "Controller"}


class Play:
    """`rows` and `answers` are what should be saved. `seen` is each tab's table, stale or not."""

    def __init__(self, first, url, chance):
        self.url, self.chance, self.rows, self.answers = url, chance, {}, {}
        self.tabs = [first, first.context.new_page()]
        self.seen = dict.fromkeys(self.tabs)
        self.count = 0

    def on_models(self, tab):
        if self.seen[tab] is None:
            tab.goto(f"{self.url}/models")
            expect(tab.get_by_text("My models")).to_be_visible()
            self.refreshed(tab)

    def refreshed(self, tab):
        settle(tab)
        expect(tab.locator(".dp-scroll tbody tr")).to_have_count(len(self.rows) + bool(self.rows))
        self.seen[tab] = {name: dict(cells) for name, cells in self.rows.items()}

    def upload(self, tab):
        self.on_models(tab)
        self.count += 1
        name = f"m{self.count}"
        text = f"name,sigma,q,steps\n{name},2,0.1,10\n"
        upload(tab, {"name": f"{name}.csv", "mimeType": "text/csv", "buffer": text.encode()})
        expect(tab.get_by_text(f"Added {name}.csv")).to_be_visible()
        self.rows[name] = {
            "name": name,
            "noise_multiplier": "2",
            "sample_rate": "0.1",
            "steps": "10",
        }
        self.refreshed(tab)

    def chosen(self, tab):
        self.on_models(tab)
        return self.chance.choice(list(enumerate(self.seen[tab])))

    def type(self, tab):
        at, name = self.chosen(tab)
        column = self.chance.choice(COLUMNS)
        self.count += 1
        type_cell(tab, at, column, text := str(10 + self.count))
        # Typing in a row that the other tab deleted brings it back.
        self.rows.setdefault(name, self.seen[tab][name])[column] = text
        self.refreshed(tab)

    def delete(self, tab):
        at, name = self.chosen(tab)
        if len(self.rows) > 1:
            delete_row(tab, at)
            self.rows.pop(name, None)
            self.refreshed(tab)

    def answer(self, tab):
        """It leaves the page without pressing Enter."""
        self.on_models(tab)
        go(tab, "Report", check=False)
        key = self.chance.choice(list(QUESTIONS))
        self.count += 1
        self.answers[key] = f"Answer {self.count}"
        tab.get_by_role("textbox", name=QUESTIONS[key]).fill(self.answers[key])
        go(tab, "Models", check=False)
        self.refreshed(tab)

    def reload(self, tab):
        self.seen[tab] = None
        self.on_models(tab)


def test_two_tabs_save_what_was_typed_and_nothing_else(tmp_path, demo_cache):
    (home := tmp_path / "home").mkdir()
    (home / "demo").symlink_to(demo_cache)
    chance, command = random.Random(3), [sys.executable, "-m", "dpmerge", "app"]
    with ExitStack() as running:
        url = running.enter_context(server(command, tmp_path))
        with visitor(url, "/models") as page:
            play = Play(page, url, chance)
            moves = chance.choices(
                ["type", "delete", "upload", "answer", "reload"], [5, 2, 2, 2, 1], k=MOVES
            )
            moves.insert(chance.randrange(MOVES), "restart")
            for number, move in enumerate(["upload", "upload", *moves]):
                if move == "restart":
                    running.close()
                    port = int(url.rpartition(":")[2])
                    running.enter_context(server(command, tmp_path, port=port))
                    play.seen = dict.fromkeys(play.tabs)
                else:
                    (tab := chance.choice(play.tabs)).bring_to_front()
                    getattr(play, move)(tab)
                saved = workspace_of(page, home)
                assert [row.cells for row in saved.rows] == [*play.rows.values()], (number, move)
                assert saved.assessment.answers == play.answers, (number, move)
