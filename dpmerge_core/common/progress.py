"""Long work says how far it is. Whoever started it may listen, at any depth of calls.

A listener cancels the work by raising what no `except Exception` catches, as Ctrl-C does.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")
Listener = Callable[[float, str], object]

_QUIET_SECONDS = 0.25


@dataclass(eq=False)
class _Loop:
    text: str
    count: int
    done: int = 0


@dataclass
class _Audience:
    listener: Listener
    told_at: float
    loops: list[_Loop] = field(default_factory=list)  # those under way, the outermost first


_audience: ContextVar[_Audience | None] = ContextVar("audience", default=None)


@contextmanager
def reported_to(listener: Listener) -> Iterator[None]:
    """`listener` gets the share done and what is being done, a few times a second at most."""
    token = _audience.set(_Audience(listener, time.monotonic()))
    try:
        yield
    finally:
        _audience.reset(token)


def report(share: float, text: str) -> None:
    """Inside a tracked loop, it is the share of that loop's item, so the whole only ever grows."""
    audience = _audience.get()
    if audience and time.monotonic() - audience.told_at > _QUIET_SECONDS:
        share = min(share, 1.0)
        for loop in reversed(audience.loops):
            share, text = (loop.done + share) / loop.count, loop.text or text
        audience.listener(share, text)
        audience.told_at = time.monotonic()


def track(items: Sequence[T], text: str) -> Iterator[T]:
    audience = _audience.get()
    loops = audience.loops if audience else []
    loops.append(loop := _Loop(text, len(items)))
    try:
        for loop.done, item in enumerate(items):
            report(0, text)
            yield item
    finally:
        loops.remove(loop)
