"""Wraps functions of torch and Opacus for as long as a run is watched, and then restores them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# Called with the function that it stands in for, and then that function's own arguments.
Wrapper = Callable[..., Any]

_INHERITED = object()
_wrappers: dict[tuple[int, str], list[Wrapper]] = {}
_originals: dict[tuple[int, str], tuple[Any, Any]] = {}  # as called, and as the owner held it


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Wrapper) -> Iterator[None]:
    """Several runs may wrap one function, and may end in any order."""
    key = (id(owner), name)
    if key not in _wrappers:
        _wrappers[key] = []
        _originals[key] = (getattr(owner, name), vars(owner).get(name, _INHERITED))
    _wrappers[key].append(wrapper)
    _install(owner, name)
    try:
        yield
    finally:
        _wrappers[key].remove(wrapper)
        _install(owner, name)


def _install(owner: Any, name: str) -> None:
    key = (id(owner), name)
    function, held = _originals[key]
    for wrapper in _wrappers[key]:
        function = _around(function, wrapper)
    if _wrappers[key]:
        setattr(owner, name, function)
        return
    del _wrappers[key], _originals[key]
    if held is _INHERITED:
        delattr(owner, name)
    else:
        setattr(owner, name, held)


def _around(inner: Callable[..., Any], wrapper: Wrapper) -> Callable[..., Any]:
    # A plain function, which a class binds as a method. A partial would not be bound.
    return lambda *args, **kwargs: wrapper(inner, *args, **kwargs)


def opacus_hook(hook: Any) -> Any:
    """Opacus's own among a layer's backward hooks, given torch's BackwardHook for one call."""
    for one in hook.user_hooks:
        if getattr(getattr(one, "func", None), "__name__", "") == "capture_backprops_hook":
            return one
    return None
