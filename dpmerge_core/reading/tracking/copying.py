"""Copies MLflow runs into a folder with a runs table, which is then read like any other."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from dpmerge_core.common import limits, progress, storage
from dpmerge_core.common.display import listing
from dpmerge_core.common.errors import InputError, Notice
from dpmerge_core.reading import archive, certificates, folders
from dpmerge_core.reading.checkpoints.checkpoint_info import Checkpoint
from dpmerge_core.reading.settings.files import is_settings_file
from dpmerge_core.reading.settings.kinds import kind_of
from dpmerge_core.reading.settings.names import read_name
from dpmerge_core.reading.tables import runs_table
from dpmerge_core.reading.tracking import addresses
from dpmerge_core.reading.tracking.addresses import Found, Place
from dpmerge_core.reading.tracking.store import Store

_OF_MLFLOW = ("conda.yaml", "python_env.yaml", "input_example.json", "serving_input_example.json")
# A watched checkpoint has measured these for itself, and a run's params are those of its end.
_MEASURED = (
    "noise_multiplier", "sample_rate", "steps", "epochs", "batch_size", "epsilon", "history",
    "learning_rate", "max_grad_norm", "accuracy",
)  # fmt: skip


@dataclass(frozen=True)
class _Model:
    file: Path
    checkpoint: Checkpoint

    @property
    def knows_its_steps(self) -> bool:
        header = any("history" in row.cells for row in self.checkpoint.rows)
        return bool(self.checkpoint.history or header or certificates.beside(self.file))


def copy(address: str, uri: str | None, folder: Path) -> list[Notice]:
    """`address` may be several, between commas. Returns what was left out."""
    store, rows, empty, notices = Store(uri), [], [], []
    with store.about(address):
        found = [
            one for part in address.split(",") for one in addresses.resolve(store, part.strip())
        ]
        for at, one in enumerate(progress.track(found, "Copying the runs…"), 1):
            models, left = _models(one, _download(store, one, folder / f"run-{at}"))
            notices += [_left_out(one, left)] * bool(left)
            if not models and one.named:
                raise InputError(f"{address}: {one.name} has no checkpoint there. Log one.")
            empty += [one.name] * (not models)
            stated = _stated(store, one.run) if models and one.run else {}
            rows += [_row(one, model, stated, folder, len(models) > 1) for model in models]
    if not rows:
        raise InputError(
            f"{address}: no run has a checkpoint. Log one with mlflow.pytorch.log_model or "
            "mlflow.log_artifact, or train under dpmerge.watch."
        )
    uses = Counter(row["name"] for row in rows)
    for row in (row for row in rows if uses[row["name"]] > 1):
        row["name"] += f" ({row['file'].partition('/')[0]})"
    runs_table.write_runs_table(folder / "runs.csv", rows)
    _share_data(folder)
    if empty:
        message = (
            f"{listing(empty)}: there is no checkpoint in MLflow, so no figure counts that, not "
            "even all-in."
        )
        notices.append(Notice("unlisted_files", message))
    return notices


def _left_out(found: Found, files: list[Path]) -> Notice:
    message = (
        f"{found.name}: {listing(file.name for file in files)} does not say which steps it holds, "
        "and the run's other checkpoints do, so it is left out."
    )
    return Notice("unlisted_files", message)


def _files(repository: Any, path: str | None = None, depth: int = 0) -> Iterator[Any]:
    for entry in repository.list_artifacts(path):
        if not entry.is_dir:
            yield entry
        elif depth < limits.NESTING:
            yield from _files(repository, entry.path, depth + 1)


def _is_needed(path: Path) -> bool:
    if path.name in _OF_MLFLOW:
        return False
    return (
        folders.is_checkpoint(path)
        or path.suffix.lower() in (".json", ".skops")
        or folders.is_named_validation(path)
        or is_settings_file(path, on_disk=False)
    )


def _download(store: Store, found: Found, folder: Path) -> dict[Path, bool]:
    """Each file, and whether the address means it."""
    files = {}
    for place in found.places:
        repository = store.artifacts(place.uri)
        (root := folder / place.folder).mkdir(parents=True, exist_ok=True)
        for entry in _files(repository):
            if archive.safe_path(entry.path) is None or not _is_needed(Path(entry.path)):
                continue
            if (entry.file_size or 0) > limits.EXPANDED_BYTES:
                raise InputError(
                    f"{entry.path} is over {limits.EXPANDED_BYTES >> 30} GB, the limit."
                )
            repository.download_artifacts(entry.path, str(root))
            files[root / entry.path] = _is_meant(place, entry.path)
    return files


def _is_meant(place: Place, path: str) -> bool:
    return not place.only or PurePosixPath(path).is_relative_to(place.only)


def _models(found: Found, files: dict[Path, bool]) -> tuple[list[_Model], list[Path]]:
    """Those to list, and those left out. Of copies of one model, the one that says most."""
    from dpmerge_core.reading.checkpoints.checkpoint import read_checkpoint

    copies, faults = defaultdict(list), []
    for file in _checkpoints(files):
        try:
            model = _Model(file, read_checkpoint(file))
            copies[model.checkpoint.fingerprint].append(model)
        except InputError as error:
            faults += [error] * files[file]
    meant = [same for same in copies.values() if any(files[one.file] for one in same)]
    if faults and not meant:
        raise InputError(f"{found.name}: {faults[0]}")
    models = [max(same, key=lambda m: (m.checkpoint.watched, m.knows_its_steps)) for same in meant]
    knowing = [model for model in models if model.knows_its_steps]
    if not knowing and len(models) > 1:
        raise InputError(
            f"{found.name} holds several models ({listing(m.file.name for m in models)}), and its "
            f"params may describe only one. Name that one, as runs:/{found.run.info.run_id}/PATH."
            if found.run
            else f"{found.name} holds several models. Register each on its own."
        )
    kept = knowing or models
    for file in set(_checkpoints(files)) - {model.file for model in kept}:
        file.unlink()
    return kept, [model.file for model in models if model not in kept]


def _checkpoints(files: dict[Path, bool]) -> list[Path]:
    """An export holds one model in several files."""
    found = []
    for parent in dict.fromkeys(file.parent for file in files):
        here = [file for file in folders.survey(parent).checkpoints if file.parent == parent]
        found += [one] if (one := folders.one_model(here)) else here
    return found


def _stated(store: Store, run: Any) -> dict[str, str]:
    """Its params over those of the runs that it is nested in, and the metrics that matter."""
    params, above = dict(run.data.params), run
    for _ in range(limits.NESTING):
        if not (parent := above.data.tags.get("mlflow.parentRunId")):
            break
        above = store.client.get_run(parent)
        params = dict(above.data.params) | params
    stated = {f"params.{key}": value for key, value in params.items()}
    for key, latest in run.data.metrics.items():
        name, column = f"metrics.{key}", read_name(f"metrics.{key}").column
        if column in ("noise_multiplier", "sample_rate", "epsilon"):
            # A schedule's last value need not be its costliest.
            values = [one.value for one in store.client.get_metric_history(run.info.run_id, key)]
            latest = (min if column == "noise_multiplier" else max)(values, default=latest)
        if column or kind_of(name, repr(latest)):
            stated[name] = repr(latest)
    return {
        name: value
        for name, value in stated.items()
        if read_name(name).column not in ("name", "file") and ".dpmerge_" not in name
    }


def _row(
    found: Found, model: _Model, stated: dict[str, str], folder: Path, several: bool
) -> dict[str, str]:
    name = f"{found.name}, {model.file.stem}" if several else found.name
    if certificates.beside(model.file):
        stated = {}
    elif model.checkpoint.watched:
        # A resumed run names its parent by this.
        name = model.file.stem
        stated = {k: v for k, v in stated.items() if read_name(k).column not in _MEASURED}
    return {"name": name, "file": model.file.relative_to(folder).as_posix(), **stated}


def _share_data(folder: Path) -> None:
    """Validation data or a pipeline that the runs logged serves them all, if they agree on it."""
    for wanted in (folders.is_named_validation, folders.is_named_pipeline):
        files = [path for path in sorted(folder.rglob("*")) if path.is_file() and wanted(path)]
        if len(set(map(storage.sha256, files))) == 1:
            shutil.copyfile(files[0], folder / files[0].name)
        for file in files:
            file.unlink()
