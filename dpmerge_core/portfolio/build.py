"""Turns rows and the files that they name into a Portfolio."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PureWindowsPath

from dpmerge_core import progress, storage
from dpmerge_core.messages import InputError, Notice, listing, quoted
from dpmerge_core.portfolio import (
    certified,
    checks,
    companions,
    exported,
    limits,
    lineage,
    noise,
    seeds,
    training,
)
from dpmerge_core.portfolio.certified import Export
from dpmerge_core.portfolio.columns import Row, parse_row
from dpmerge_core.portfolio.facts import Checkpoint
from dpmerge_core.portfolio.training import Training
from dpmerge_core.portfolio.values import Model, Portfolio

# A row's `file` cell to the file, or None where there is no such file.
Locate = Callable[[str], Path | None]


@dataclass(frozen=True)
class Draft:
    """The models that are ready, and what is wrong with each of the others."""

    portfolio: Portfolio
    problems: dict[str, str]


def name_of(row: Row, index: int) -> str:
    file = PureWindowsPath(row.cells.get("file", ""))
    return (
        row.cells.get("name") or file.stem or row.cells.get("certificate") or f"model {index + 1}"
    )


def certificate_places(cell: str) -> list[str]:
    """A cell may name a certificate, or the folder of an export."""
    return [cell, f"{cell}/certificate.json", f"{cell}/public/certificate.json"]


def build(rows: Sequence[Row], locate: Locate, notices: Sequence[Notice] = ()) -> Draft:
    if len(rows) > limits.MODELS:
        raise InputError(
            f"There are {len(rows)} models, and {limits.MODELS} is the limit. Remove some."
        )
    builder = _Builder(locate, list(notices))
    for row, name in progress.track(
        [*zip(rows, names_of(rows), strict=True)], "Reading the models…"
    ):
        if name in builder.where:
            raise InputError(f"{row.origin}: two models are named {quoted(name)}. Rename one.")
        builder.where[name] = f"{row.origin} ({name})"
        with builder.attempt(name):
            builder.read(row, name)
    return builder.finish()


def names_of(rows: Sequence[Row]) -> list[str]:
    """Runs often all save 'model.pt', each in a folder of its own: then the path is the name."""
    names = [name_of(row, index) for index, row in enumerate(rows)]
    return [
        row.cells["file"]
        if names.count(name) > 1 and row.cells.keys() & {"name", "file"} == {"file"}
        else name
        for row, name in zip(rows, names, strict=True)
    ]


@dataclass
class _Builder:
    locate: Locate
    notices: list[Notice]
    where: dict[str, str] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    checkpoints: dict[str, Checkpoint] = field(default_factory=dict)
    trainings: dict[str, Training] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.problems.setdefault(name, str(error))

    def read(self, row: Row, name: str) -> None:
        rows, history = [row], []
        if "file" in row.cells:
            from dpmerge_core.portfolio.checkpoint import read_checkpoint

            file = self.locate(row.cells["file"])
            if file is None:
                raise InputError(
                    f"{self.where[name]}: file {quoted(row.cells['file'])} is not among the files "
                    "given. Add it, correct its name, or clear the cell to get ε alone."
                )
            checkpoint = self.checkpoints[name] = read_checkpoint(file)
            self.files[name] = file
            beside, ignored = companions.rows_beside(file)
            rows += [*beside, *checkpoint.rows]
            self.notices += [*ignored, *checkpoint.notices]
            if checkpoint.history:
                history = [(f"the history in {file.name}", {"history": checkpoint.history})]
        sources = [(one.origin, parse_row(one, name)) for one in rows]
        export = self._export(name, sources[0][1].get("certificate"))
        if export:
            self.trainings[name] = training.of_export(name, self.where[name], sources, export)
            return
        self.trainings[name] = training.resolve(name, self.where[name], [*sources, *history])
        checks.check_model(self.trainings[name], self.checkpoints.get(name))

    def _certificate(self, cell: str) -> Path | None:
        found = map(self.locate, certificate_places(cell))
        return next((path for path in found if path and path.suffix.lower() == ".json"), None)

    def _export(self, name: str, cell: str | None) -> Export | None:
        file = self.files.get(name)
        if cell is None:
            return certified.beside(file) if file else None
        if (path := self._certificate(cell)) is None:
            raise InputError(
                f"{self.where[name]}: certificate {quoted(cell)} is not among the files "
                "given. Add it."
            )
        export = certified.read_export(path)
        if file and storage.sha256(file) not in export.hashes:
            raise InputError(
                f"{self.where[name]}: {file.name} is not the file that {path.name} "
                "certifies. If it "
                "was trained further, give the certificate as its parent."
            )
        return export

    def _adopt_exports(self) -> None:
        """A parent that is no model's name may be the path of an export."""
        names = {name.casefold() for name in self.where}
        for name, one in self.trainings.items():
            parent = one.fields.get("parent", name)
            if parent.casefold() not in names and (path := self._certificate(parent)):
                with self.attempt(name):
                    one.export = certified.read_export(path)

    def finish(self) -> Draft:
        self._adopt_exports()
        trainings = list(self.trainings.values())
        dataset, unit = (checks.common_value(trainings, key) for key in ("dataset", "unit"))
        self._join_duplicates()
        checks.check_frozen(trainings, self.checkpoints)
        family = lineage.Family(self.trainings, self.checkpoints, self.where)
        for name in self.trainings:
            with self.attempt(name):
                family.link(name)
        for name in family.linked:
            with self.attempt(name):
                family.check_run(name)
        for name, one in family.linked.items():
            if faulty := self.problems.keys() & set(one.ancestors):
                message = f"{self.where[name]}: fix its ancestor {min(faulty)} first."
                self.problems.setdefault(name, message)
        records = checks.records_per_person(trainings, unit)
        same = exported.same_runs(family.linked, self.checkpoints)
        labels = self._noise_labels(family, same)
        linked = lineage.marked(exported.joined(family.linked, same), labels, records or 1)
        models = [self._model(n, linked[n]) for n in self.where if n not in self.problems]
        notices = tuple(dict.fromkeys(self.notices))
        portfolio = Portfolio(
            tuple(models), dataset, unit, notices, tuple(self.problems), records_per_person=records
        )
        return Draft(portfolio, self.problems)

    def _join_duplicates(self) -> None:
        """The same weights twice are one run, so their noise is not independent."""
        copies = defaultdict(list)
        for name, one in self.trainings.items():
            if name in self.checkpoints:
                copies[self.checkpoints[name].fingerprint].append(one)
        for group in (group for group in copies.values() if len(group) > 1):
            names = listing(one.name for one in group)
            run_ids = {one.fields["run_id"] for one in group if "run_id" in one.fields}
            if (
                len({(one.run, one.fields.get("parent"), one.export) for one in group}) > 1
                or len(run_ids) > 1
            ):
                for one in group:
                    self.problems[one.name] = (
                        f"{self.where[one.name]}: {names} hold the same weights, but their "
                        "metadata differs. Check the file column, and remove the wrong row."
                    )
                continue
            for one in group:
                one.fields["run_id"] = min(run_ids, default=f"same weights as {group[0].name}")
            message = (
                f"{names} hold the same weights. They count once, and merging them gains nothing."
            )
            self.notices.append(Notice("duplicate_model", message))

    def _noise_labels(self, family: lineage.Family, same: dict[str, str]) -> dict[str, set[str]]:
        keys = {name: one.run.key for name, one in family.linked.items() if one.run}
        groups: dict[str, set[str]] = defaultdict(set)
        own, shown = list(keys), {name: name for name in keys}
        for name, one in self.trainings.items():
            for key, known in certified.remembered_seeds(one.export).items() if one.export else ():
                run = same.get(key, key)
                keys[run], shown[run] = run, name
                for digest in known:
                    groups[f"seed:{digest}"].add(run)
        digests = bool(groups) or any("seed_digest" in t.fields for t in self.trainings.values())
        for name in own:
            fields = self.trainings[name].fields
            if "seed" in fields:
                groups[
                    f"seed:{(seeds.digest if digests else seeds.canonical)(fields['seed'])}"
                ].add(name)
            for digest in fields.get("seed_digest", "").split():
                groups[f"seed:{digest}"].add(name)
        private = {name: one for name, one in self.checkpoints.items() if name in keys}
        for found in noise.shared_noise_groups(private):
            joined = [
                label for label in groups if label.startswith("weights") and groups[label] & found
            ]
            groups[f"weights:{min(found)}"] = set(found).union(*map(groups.pop, joined))
        labels: dict[str, set[str]] = defaultdict(set)
        told: list[set[str]] = []
        for label, names in groups.items():
            for name in names:
                labels[name].add(label)
            if len({keys[name] for name in names}) > 1 and not any(names <= old for old in told):
                told.append(names)
                evidence = (
                    "have the same seed"
                    if label.startswith("seed")
                    else "show, in their weights, one seed"
                )
                holders = {shown[name] for name in names}
                message = (
                    f"{listing(n for n in self.where if n in holders)} {evidence}, so they "
                    "drew the "
                    "same noise. Averaging them, or releasing two, has no ε. One of them alone, or "
                    "one picked at random, keeps its ε, unless another of them is its ancestor. "
                    f"{seeds.RESEED}"
                )
                self.notices.append(Notice("shared_noise", message))
        return labels

    def _model(self, name: str, linked: lineage.Lineage) -> Model:
        one = self.trainings[name]
        if linked.ancestors:
            one.assumptions.append(f"Its ε counts the steps of {listing(linked.ancestors)} too.")
        return Model(
            name=name,
            file=self.files.get(name),
            checkpoint=self.checkpoints.get(name),
            fields={key: value for key, value in one.fields.items() if "seed" not in key},
            run=linked.run,
            steps=linked.steps,
            ancestors=linked.ancestors,
            assumptions=tuple(one.assumptions),
            notices=tuple(one.notices),
            sampling_assumed=one.sampling_assumed,
            seed_digests=partial(seeds.digests_in, one.fields),
            inherited=linked.inherited,
        )
