"""Copies files into a workspace, under names that overwrite no model."""

import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path

from dpmerge_core.common import storage
from dpmerge_core.formats.workspace import Scoring
from dpmerge_core.reading import certificates, folders, model_files
from dpmerge_core.reading.checkpoints import adapter_settings, companions
from dpmerge_core.reading.folders import folded
from dpmerge_core.reading.validation.examples import load_validation
from dpmerge_core.reading.validation.table import NoLabelColumn
from dpmerge_core.workspace import packing
from dpmerge_core.workspace.store import OWN, Workspace


def set_validation(workspace: Workspace, path: Path) -> None:
    """Keeps the earlier data unless the new file can be read."""
    label = None
    try:
        load_validation(path)
    except NoLabelColumn as error:
        # The page asks which column it is.
        label = (
            workspace.state.validation_label
            if workspace.state.validation_label in error.columns
            else None
        )
    shutil.rmtree(workspace.validation_folder, ignore_errors=True)
    workspace.validation_folder.mkdir(parents=True)
    target = workspace.validation_folder / path.name.replace(":", "_").replace("\\", "_")
    if path.is_dir():
        target = Path(shutil.make_archive(str(target), "zip", path))
    else:
        shutil.copyfile(path, target)
    state = workspace.state
    state.validation_file, state.validation_label, state.validation_public = (
        target.name,
        label,
        False,
    )
    state.scorings[OWN] = Scoring()
    state.source = OWN
    workspace.save()


def import_portfolio(workspace: Workspace, path: Path) -> None:
    """Copies in a portfolio from the operator's own disk, for `dpmerge app PORTFOLIO`."""
    if path.suffix.lower() == packing.SUFFIX:
        packing.unpack(workspace, path)
        return
    base, rows, workspace.state.notices = folders.discover(path)
    workspace.files.mkdir(parents=True, exist_ok=True)
    copied = []
    for row, name in zip(rows, model_files.names_of(rows), strict=True):
        if file := "file" in row.cells and folders.locate(base, row.cells["file"], path):
            known = file.suffix.lower() in folders.CHECKPOINTS
            target = free_name(workspace.files / (file.name if known else f"{file.name}.pt"))
            shutil.copyfile(file, target)
            copy_companions(file, target)
            for beside in filter(certificates.is_certificate, file.parent.glob("*.json")):
                shutil.copyfile(
                    beside, free_name(workspace.files / "certificate.json", same_as=beside)
                )
            row = replace(row, cells={"name": name, **row.cells, "file": target.name})
        for key in ("parent", "certificate"):
            places = model_files.certificate_places(row.cells[key]) if key in row.cells else []
            found = (folders.locate(base, place, path) for place in places)
            if file := next((f for f in found if f and certificates.is_certificate(f)), None):
                target = free_name(workspace.files / "certificate.json", same_as=file)
                shutil.copyfile(file, target)
                row = replace(row, cells={**row.cells, key: target.name})
        copied.append(row)
    workspace.state.source = OWN
    workspace.set_rows(copied)
    if validation := folders.validation_in(base):
        set_validation(workspace, validation)


def copy_companions(file: Path, target: Path) -> None:
    pairs = [
        (companions.sidecar_of(file), companions.sidecar_of(target) or target.with_suffix(".json")),
        (adapter_settings.adapter_config_path(file), adapter_settings.adapter_config_path(target)),
    ]
    for source, copy in pairs:
        if source and copy and source.is_file():
            shutil.copyfile(source, copy)


def free_name(path: Path, same_as: Path | None = None) -> Path:
    """`path`, or 'name (2).pt' where the name is taken by something other than `same_as`."""
    taken = {folded(p.name): p for p in path.parent.iterdir()} if path.parent.is_dir() else {}
    for number in count(1):
        candidate = path if number == 1 else path.with_stem(f"{path.stem} ({number})")
        other = taken.get(folded(candidate.name))
        if other is None:
            return candidate
        if same_as and other.is_file() and storage.sha256(other) == storage.sha256(same_as):
            return other
    raise AssertionError
