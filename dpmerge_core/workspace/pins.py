"""Merges that are kept for comparison."""

from contextlib import suppress
from itertools import count

from dpmerge_core.common.errors import InputError
from dpmerge_core.formats.workspace import Pin, Settings
from dpmerge_core.merging.merge import Merge
from dpmerge_core.portfolio.model import Portfolio
from dpmerge_core.scoring import compatibility

MOST = 6


def add(settings: Settings, portfolio: Portfolio) -> None:
    held = {name: weight for name, weight in settings.weights.items() if weight}
    names = (f"Option {number}" for number in count(1))
    pin = Pin(
        next(n for n in names if n not in [p.name for p in settings.pins]), settings.method, held
    )
    known = [(old.method, old.weights) for old in settings.pins]
    if _merge(pin, portfolio) and (pin.method, held) not in known and len(known) < MOST:
        settings.pins.append(pin)


def remove(settings: Settings, name: str) -> None:
    settings.pins = [pin for pin in settings.pins if pin.name != name]


def merges(settings: Settings, portfolio: Portfolio) -> dict[str, Merge]:
    """Those whose models are all still there."""
    return {pin.name: merge for pin in settings.pins if (merge := _merge(pin, portfolio))}


def _merge(pin: Pin, portfolio: Portfolio) -> Merge | None:
    with suppress(InputError):
        merge = Merge(pin.method, [pin.weights.get(name, 0.0) for name in portfolio.names])
        if pin.method == "lc":
            compatibility.check_averageable(merge.chosen(portfolio)[0])
        return merge if pin.weights.keys() <= set(portfolio.names) else None
    return None
