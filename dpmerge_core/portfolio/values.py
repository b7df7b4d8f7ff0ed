"""A checked portfolio. It refers to files and holds no tensors."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from dpmerge_core.messages import Notice, listing
from dpmerge_core.portfolio.columns import Fields
from dpmerge_core.portfolio.factories import Factory
from dpmerge_core.portfolio.facts import Checkpoint
from dpmerge_core.steps import Run, Steps

RECORDED = "recorded-"


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    name: str
    file: Path | None
    checkpoint: Checkpoint | None
    fields: Fields  # the metadata, less the seed
    run: Run | None  # its own steps; None if it saw only public data
    steps: Steps  # all that it reveals: its ancestors' steps, then its own
    ancestors: tuple[str, ...]
    assumptions: tuple[str, ...]
    notices: tuple[Notice, ...]
    sampling_assumed: bool
    # Called only for an export, since the digests are slow to compute.
    seed_digests: Callable[[], set[str]] = set
    inherited: frozenset[str] = frozenset()  # the keys of the runs that it has from a certificate

    @property
    def recorded(self) -> bool:
        """Whether the recorder drew its run_id. One that a person chose may be a sweep's."""
        return bool(re.fullmatch(RECORDED + "[0-9a-f]{16}", self.fields.get("run_id", "")))

    def __repr__(self) -> str:
        return f"Model({self.name!r})"


@dataclass(frozen=True, eq=False)
class Portfolio:
    models: tuple[Model, ...]
    dataset: str | None = None
    unit: str | None = None
    notices: tuple[Notice, ...] = ()
    # Models that are known to exist but have no ε. While there are any, there is no all-in figure.
    left_out: tuple[str, ...] = ()
    source: Path | None = None  # what was opened
    folder: Path | None = None  # what the file cells are relative to
    factories: tuple[Factory, ...] = ()
    records_per_person: int | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(model.name for model in self.models)

    @property
    def protected(self) -> str:
        """What one ε protects, as a noun."""
        return "person" if self.records_per_person else self.unit or "record"

    @cached_property
    def per_record(self) -> "Portfolio":
        """The same models, priced for one of the units that were clipped."""
        models = tuple(
            replace(
                m,
                run=m.run and replace(m.run, group=1),
                steps=tuple(replace(r, group=1) for r in m.steps),
            )
            for m in self.models
        )
        return replace(self, models=models, records_per_person=None)

    def with_ancestors(self, models: list[Model]) -> list[Model]:
        names = {name for model in models for name in (model.name, *model.ancestors)}
        return [model for model in self.models if model.name in names]

    def notices_about(self, models: Sequence[Model]) -> list[Notice]:
        """The portfolio's warnings and these models' own, each said once."""
        holders = defaultdict(list)
        for model in models:
            for notice in model.notices:
                holders[notice].append(model.name)
        named = (Notice(n.code, f"{listing(names)}: {n.message}") for n, names in holders.items())
        return [*self.notices, *named]
