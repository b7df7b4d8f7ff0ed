"""Takes uploads into a workspace. Nothing that was there is lost to a bad upload."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from dpmerge_core.common import limits, progress
from dpmerge_core.common.display import listing, quoted
from dpmerge_core.common.errors import InputError
from dpmerge_core.formats.rows import Row
from dpmerge_core.reading import archive, certificates, folders
from dpmerge_core.reading.checkpoints import adapter_settings, companions
from dpmerge_core.reading.folders import folded
from dpmerge_core.reading.tables import runs_table
from dpmerge_core.reading.validation.examples import TABLES, load_validation
from dpmerge_core.workspace import packing
from dpmerge_core.workspace.copying import copy_companions, free_name, set_validation
from dpmerge_core.workspace.rows import merged
from dpmerge_core.workspace.store import OWN, Workspace

Upload = tuple[str, BinaryIO]


@dataclass
class Report:
    added: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@contextmanager
def staged(workspace: Workspace, uploads: Iterable[Upload]) -> Iterator[Path]:
    workspace.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=workspace.folder, prefix="upload-") as folder:
        for name, stream in uploads:
            inside = archive.safe_path(name.replace(":", "_"))
            if inside is None:
                raise InputError(f"{quoted(name)} is not a plain file name. Rename the file.")
            path = free_name(Path(folder, inside))
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as copy:
                shutil.copyfileobj(stream, copy)
        yield Path(folder)


def add_files(workspace: Workspace, uploads: Iterable[Upload]) -> Report:
    """Checkpoints, sidecars, a runs table, validation data, or zips of them."""
    try:
        with staged(workspace, uploads) as stage:
            loose = [path for path in stage.iterdir() if path.is_file()]
            for path in loose:
                if path.suffix.lower() == packing.SUFFIX:
                    raise InputError(f"{path.name} is a saved workspace. Open it under Workspace.")
                if path.suffix.lower() == ".zip" and not folders.is_validation(path):
                    archive.unpack(path, free_name(stage / path.stem))
                    path.unlink()
            return _Intake(workspace, stage, loose).run()
    except InputError as error:
        # Checkpoints without the metadata that came with them could show too small an ε.
        return Report(errors=[f"{error} Nothing from this upload was added."])


class _Intake:
    def __init__(self, workspace: Workspace, stage: Path, loose: Sequence[Path]) -> None:
        self.workspace, self.stage, self.loose = workspace, stage, loose
        self.contents = folders.survey(stage)
        self.report = Report()
        self.certificates: list[Path] = []
        self.stored: dict[str, str] = {}  # a staged path, folded, to the name it is stored under

    def run(self) -> Report:
        contents, state = self.contents, self.workspace.state
        table = folders.choose_table(contents.tables, "The upload")
        incoming, notices = runs_table.read_runs_table(table) if table else ([], state.notices)
        sidecars = self._sort_others()
        notices = list(dict.fromkeys([*notices, *companions.unused_settings(contents.others)]))
        if len(contents.checkpoints) > limits.MODELS:
            raise InputError(
                f"The upload has over {limits.MODELS} checkpoints, which is the limit."
            )
        self._prune()
        self._refuse_namesakes(incoming, sidecars)
        for path in progress.track(contents.checkpoints, "Checking the checkpoints…"):
            self._store_checkpoint(path, sidecars)
        for path in self.certificates:
            target = free_name(self.workspace.files / path.relative_to(self.stage), same_as=path)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
            self.report.added.append(path.name)
            stored = target.relative_to(self.workspace.files).as_posix()
            self.report.notes.append(
                f"For a model fine-tuned from that export, set parent to {stored}."
            )
        for sidecar in sidecars:
            self._store_late_sidecar(sidecar)
        if table:
            folder = table.parent.relative_to(self.stage).as_posix()
            incoming = [self._renamed(row, folder) for row in incoming]
            self.report.added.append(table.name)
        rows = merged(
            state.rows, incoming, self.workspace.checkpoints(), list(self.stored.values())
        )
        if len(rows) > limits.MODELS:
            raise InputError(
                f"That would make {len(rows)} models, and {limits.MODELS} is the limit."
            )
        for path in contents.validation[:1]:
            try:
                set_validation(self.workspace, path)
                self.report.added.append(path.name)
            except InputError as error:
                self.report.errors.append(str(error))
        if self.report.added:
            state.notices, state.source = notices, OWN
            self.workspace.set_rows(rows)
        return self.report

    def _sort_others(self) -> list[Path]:
        """Returns the sidecars, all of them readable."""
        stems = {path.with_suffix("") for path in self.contents.checkpoints} | set(
            self.contents.checkpoints
        )
        sidecars, unused = [], self.contents.validation[1:]
        configs = {adapter_settings.adapter_config_path(path) for path in self.contents.checkpoints}
        for path in self.contents.others:
            suffix = path.suffix.lower()
            paired = folded(str(path.with_suffix(""))) in {folded(str(stem)) for stem in stems}
            if certificates.is_certificate(path):
                certificates.read_export(path)
                self.certificates.append(path)
            elif path in configs:
                runs_table.read_json(path)
            elif suffix == ".json" and (paired or path in self.loose):
                runs_table.read_sidecar(path)
                sidecars.append(path)
            elif path in self.loose and suffix in (*TABLES, ".xls", ".ods"):
                self._take_as_validation(path)
            elif path in self.loose:
                self.report.errors.append(
                    f"{path.name}: this is not a checkpoint "
                    f"({', '.join(folders.CHECKPOINTS)}), a runs "
                    "table or a sidecar, so it was not added. If it is a checkpoint, end "
                    "its name in .pt."
                )
            else:
                unused.append(path)
        unused += [
            path
            for path in self.contents.tables
            if path != folders.choose_table(self.contents.tables, "")
        ]
        if unused:
            self.report.notes.append(f"Not used: {listing(path.name for path in unused)}.")
        return sidecars

    def _take_as_validation(self, path: Path) -> None:
        try:
            load_validation(path)
        except InputError:
            raise InputError(
                f"{path.name}: this is no runs table (CSV or .xlsx, with columns such as "
                "name, file and "
                "noise_multiplier). If it is validation data, upload it under Validation data."
            ) from None
        self.contents.validation.append(path)

    def _refuse_namesakes(self, incoming: Sequence[Row], sidecars: Sequence[Path]) -> None:
        """Metadata that comes alone must not land on the wrong one of two files of its name."""
        fresh = {folded(path.stem) for path in self.contents.checkpoints}
        named = [row.cells.get("file") or row.cells.get("name", "") for row in incoming]
        named += [path.stem for path in sidecars]
        for name in named:
            files = [name, *(name + suffix for suffix in folders.CHECKPOINTS)]
            same = next(filter(None, map(self.workspace.namesakes, files)), [])
            told_apart = {folded(file) for file in same} <= set(map(folded, named))
            if same and not told_apart and PurePosixPath(folded(name)).stem not in fresh:
                raise InputError(
                    f"Different files were uploaded as {quoted(name)}: they are {listing(same)} "
                    "here. Upload the metadata together with its checkpoint, or type it in."
                )

    def _prune(self) -> None:
        """Deletes the files of rows that were removed and that undo can no longer bring back."""
        used = {folded(row.cells.get("file", "")) for row in self.workspace.state.rows}
        used |= {
            folded(row.cells.get("file", "")) for row in self.workspace.state.previous_rows or ()
        }
        for name in self.workspace.checkpoints():
            if folded(name) not in used:
                if sidecar := companions.sidecar_of(self.workspace.files / name):
                    sidecar.unlink()
                (self.workspace.files / name).unlink()

    def _store_checkpoint(self, path: Path, sidecars: list[Path]) -> None:
        from dpmerge_core.reading.checkpoints.checkpoint import read_checkpoint

        sidecar = companions.sidecar_of(path)
        sidecars[:] = [other for other in sidecars if other != sidecar]
        inside = path.relative_to(self.stage)
        target = free_name(self.workspace.files / inside, same_as=path)
        try:
            read_checkpoint(path)
        except InputError as error:
            self.report.errors.append(str(error))
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
        copy_companions(path, target)
        self.stored[folded(inside.as_posix())] = target.relative_to(self.workspace.files).as_posix()
        self.report.added.append(path.name)

    def _store_late_sidecar(self, path: Path) -> None:
        """A sidecar that came without its checkpoint."""
        stem = folded(path.stem)
        files = [self.workspace.files / name for name in self.workspace.checkpoints()]
        owners = [file for file in files if stem in (folded(file.stem), folded(file.name))]
        if len(owners) != 1:
            self.report.errors.append(
                f"{path.name}: a sidecar is named after one checkpoint, and there is no single "
                f"{path.stem}.pt. It was not used. Rename it, or upload the two together."
            )
            return
        shutil.copyfile(path, companions.sidecar_of(owners[0]) or owners[0].with_suffix(".json"))
        self.report.added.append(path.name)

    def _renamed(self, row: Row, folder: str) -> Row:
        stored = self.stored.get(folded(f"{folder}/{row.cells.get('file', '')}"))
        return replace(row, cells={**row.cells, "file": stored}) if stored else row
