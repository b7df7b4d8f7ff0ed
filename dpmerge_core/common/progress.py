"""Long work says how far it is. Whoever started it may listen, at any depth of calls."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
Listener = Callable[[float, str], object]

_QUIET_SECONDS = 0.25
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def reported_to(listener: Listener) -> Iterator[None]:
    """`listener` gets the share done and what is being done, a few times a second at most."""
    last = time.monotonic()

    def throttled(share: float, text: str) -> None:
        nonlocal last
        if time.monotonic() - last > _QUIET_SECONDS:
            listener(share, text)
            last = time.monotonic()

    token = _listener.set(throttled)
    try:
        yield
    finally:
        _listener.reset(token)


def report(share: float, text: str) -> None:
    if listener := _listener.get():
        listener(min(share, 1.0), text)


def track(items: Sequence[T], text: str) -> Iterator[T]:
    for done, item in enumerate(items):
        report(done / len(items), text)
        yield item
