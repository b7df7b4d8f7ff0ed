"""Figures rounded in the safe direction, and names as they stand in a sentence."""

import math
import re
from collections.abc import Iterable
from decimal import ROUND_CEILING, Decimal

# Only what can be markup where it stands, since a card or a label may be read as plain text.
_MARKUP = re.compile(
    r"[\\`*\[\]<>$~|@#{}]|(?<![^\W_])_|_(?![^\W_])|&(?=\w+;)|:(?! )|(?<=www)\.|^[-+=(]|!$", re.I
)


def round_up(value: float, digits: int) -> float:
    """The least number with `digits` significant digits that is not below `value`."""
    if value == 0 or math.isinf(value):
        return value
    exact = Decimal(repr(float(value)))
    return float(exact.quantize(Decimal(1).scaleb(exact.adjusted() - digits + 1), ROUND_CEILING))


def show_epsilon(epsilon: float | None) -> str:
    if epsilon is None:
        return "n/a"
    if math.isinf(epsilon):
        return "∞"
    rounded = round_up(epsilon, 3)
    if 100 <= rounded < 1e9:
        return f"{rounded:,.0f}"
    return f"{rounded:#.3g}" if rounded else "0"


def show_share(share: float) -> str:
    """A weight or chance as a percentage that never reads as 0% or 100% unless it is."""
    digits = 3 if share < 0.999 or share == 1 else 2 - math.floor(math.log10(1 - share))
    return f"{Decimal(f'{100 * share:.{digits}g}'):f}%"


def show_risk(chance: float) -> str:
    """A bound on a chance, as a percentage that is rounded up."""
    return f"{Decimal(repr(min(round_up(round(100 * chance, 9), 2), 100.0))).normalize():f}%"


def show_spent(share: float) -> str:
    """A share of a budget, rounded up."""
    return "∞" if math.isinf(share) else f"{math.ceil(round(100 * share, 9)):,}%"


def listing(names: Iterable[object], most: int = 6) -> str:
    """'a, b and c', cut short past `most` names."""
    items = [str(name) for name in names]
    if len(items) > most:
        items = [*items[: most - 1], f"{len(items) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def quoted(text: object) -> str:
    """A user's value inside a message, cut so that it cannot drown the message."""
    text = str(text)
    return f"'{text}'" if len(text) <= 60 else f"'{text[:57]}…'"


def whole(error: object) -> str:
    """Another program's reason inside a message. Only a dump of data is cut."""
    text = " ".join(str(error).split()).removesuffix(".")
    return text if len(text) <= 1000 else f"{text[:999]}…"


def escape_markdown(text: str) -> str:
    """Makes users' text literal: no links, images, HTML, maths or emoji codes."""
    escaped = _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", escaped)


def first_problems(messages: Iterable[str], most: int = 10) -> list[str]:
    """One fault in a run is one in each of its hundreds of checkpoints."""
    found = list(dict.fromkeys(messages))
    if (more := len(found) - most) > 1:
        return [*found[:most], f"There are {more:,} more problems."]
    return found


def shortened(name: str, most: int = 24) -> str:
    """Cut in the middle, since the names of a sweep differ at their ends."""
    head = most // 3
    return name if len(name) <= most else f"{name[:head]}…{name[head + 1 - most :]}"
