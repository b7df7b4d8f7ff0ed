"""The operator's own model code. It is named on the command line, never in an uploaded file."""

import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from operator import attrgetter
from pathlib import Path

from dpmerge_core.common.display import quoted
from dpmerge_core.common.errors import InputError


@dataclass(frozen=True)
class Factory:
    name: str
    build: Callable[[], object]


def factory_from(given: str | Callable[[], object]) -> Factory:
    if isinstance(given, str):
        return _imported(given)
    return Factory(f"{given.__module__}:{getattr(given, '__qualname__', 'build')}", given)


@cache
def _imported(name: str) -> Factory:
    source, _, attribute = name.rpartition(":")
    usage = "Give pkg.module:function or file.py:function, which returns an nn.Module."
    if not source or not attribute:
        raise InputError(f"--model is {quoted(name)}. {usage}")
    # Last on the path, so that no file there can stand in for an installed package.
    sys.path.append(str(Path(source).resolve().parent if source.endswith(".py") else Path.cwd()))
    try:
        if source.endswith(".py"):
            build = runpy.run_path(source)[attribute]
        else:
            build = attrgetter(attribute)(import_module(source))
    except (Exception, SystemExit) as error:
        raise InputError(f"--model {name} cannot be imported ({error!r}). {usage}") from None
    if not callable(build):
        raise InputError(f"--model {name} is not a function or a class. {usage}")
    return Factory(name, build)
