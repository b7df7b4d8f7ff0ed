"""What the benchmarks share: a table of results against targets, and a home that is thrown away."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def scratch_home() -> Iterator[Path]:
    """So that no benchmark's export enters the user's own record."""
    with tempfile.TemporaryDirectory() as home:
        os.environ["DPMERGE_HOME"] = home
        yield Path(home)


class Report:
    """Prints Markdown, a row at a time. `status` is 1 once a target is missed."""

    def __init__(self) -> None:
        self.status = 0
        print("| Measure | Result | Target | From |\n|---|--:|---|---|", flush=True)

    def at_most(self, what: str, value: float, most: float, source: str = "") -> None:
        self._row(what, value, f"≤ {most:g}", value <= most, source)

    def at_least(self, what: str, value: float, least: float, source: str = "") -> None:
        self._row(what, value, f"≥ {least:g}", value >= least, source)

    def _row(self, what: str, value: float, target: str, met: bool, source: str) -> None:
        self.status |= not met
        shown = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        print(
            f"| {what} | {shown} | {target}{'' if met else ', **missed**'} | {source} |", flush=True
        )
