"""Where things stand in the briefing's pictures, in percent of each picture's width or height."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from matplotlib.ticker import MaxNLocator

from dpmerge_core.report.briefing.readings import Reading

_DOTS_A_ROW, _MOST_TICKS = 50, 6


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    log: bool = False

    @classmethod
    def over(cls, values: Iterable[float], may_be_log: bool = False) -> Self:
        finite = [value for value in values if math.isfinite(value)] or [1.0]
        low, high = min(finite), max(finite)
        if low == high:
            low, high = low - (abs(low) or 1) / 50, high + (abs(high) or 1) / 50
        return cls(low, high, may_be_log and low > 0 and high > 4 * low)

    def at(self, value: float) -> float:
        """What is infinite stands at the far edge, beyond the margin."""
        bend = math.log if self.log else float
        share = (bend(max(value, self.low) if self.log else value) - bend(self.low)) / (
            bend(self.high) - bend(self.low)
        )
        return round(min(max(7 + 86 * share, 0), 100), 2)

    @property
    def ticks(self) -> list[float]:
        found = list(MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(self.low, self.high))
        if self.log:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            found = [step * 10.0**power for power in powers for step in (1, 2, 5)]
        found = [tick for tick in found if 0 < self.at(tick) < 100]
        found = [tick for tick in found if not self.log or tick >= self.low]
        return found[:: math.ceil(len(found) / _MOST_TICKS) or 1]


def staircase(readings: Sequence[Reading], across: Scale, up: Scale) -> str:
    """The best score within each ε. It rises in steps, since nothing lies between two points."""
    path, best = "", -math.inf
    for one in readings:
        if one.score and one.score.value > best and math.isfinite(one.place):
            x, y, best = across.at(one.place), 100 - up.at(one.score.value), one.score.value
            path += f"H{x}V{y:g}" if path else f"M{x} {y:g}"
    return path and f"{path}H100"


def dots(count: int) -> str:
    """A line through the first `count` dots of the crowd, which the style sheet draws as dots."""
    rows = (min(count - done, _DOTS_A_ROW) for done in range(0, count, _DOTS_A_ROW))
    return "".join(f"M5 {10 * at + 5}h{10 * length - 9}" for at, length in enumerate(rows))
