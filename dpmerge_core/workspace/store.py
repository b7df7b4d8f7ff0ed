"""A workspace's folder and its state file."""

import json
import re
import secrets
import shutil
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

import pydantic
from pydantic import Field

from dpmerge_core import demo, storage
from dpmerge_core.audit.hidden_state import Audit
from dpmerge_core.messages import InputError, Notice
from dpmerge_core.portfolio import archive, build, certified, limits, sources, tables
from dpmerge_core.portfolio.build import Draft
from dpmerge_core.portfolio.columns import COLUMNS, Row
from dpmerge_core.portfolio.validation import METRIC_KEYS
from dpmerge_core.report.assessment import Assessment

FORMAT = "dpmerge-workspace"
FORMAT_VERSION = 1
STATE_FILE = "workspace.json"
OWN = "own"

Share = Annotated[float, Field(ge=0, le=1)]


def new_token() -> str:
    return secrets.token_hex(16)


def is_token(text: object) -> bool:
    return isinstance(text, str) and bool(re.fullmatch(r"[0-9a-f]{32}", text))


@dataclass
class Pin:
    name: str
    method: Literal["lc", "rs"]
    weights: dict[str, Share]


@dataclass
class Settings:
    """Where the Merge page's controls stand. `weights` holds the ticked models."""

    target: Annotated[float, Field(ge=0, le=1e9)]
    method: Literal["lc", "rs"] = "lc"
    weights: dict[str, Share] = field(default_factory=dict)
    delta: Annotated[float, Field(ge=1e-30, le=0.5)] = 1e-5
    basis: Literal["certified", "stepwise"] = "certified"
    locked: list[str] = field(default_factory=list)
    pins: Annotated[list[Pin], Field(max_length=64)] = field(default_factory=list)


@dataclass
class Scoring:
    """How one portfolio is judged."""

    metric: str | None = None
    group: str | None = None


@dataclass
class State:
    source: str = "repeated"  # a demo's name, or OWN
    rows: list[Row] = field(default_factory=list)
    previous_rows: list[Row] | None = None
    notices: list[Notice] = field(default_factory=list)
    validation_file: str | None = None
    validation_label: str | None = None
    validation_public: bool = False
    # These are by source.
    settings: dict[str, Settings] = field(default_factory=dict)
    scorings: dict[str, Scoring] = field(default_factory=dict)
    assessments: dict[str, Assessment] = field(default_factory=dict)
    audits: dict[str, Audit] = field(default_factory=dict)
    presenting: bool = False
    dataset: str | None = None  # in the ledger, where the user chose another than the table's

    @property
    def scoring(self) -> Scoring:
        group = demo.DEMOS[self.source].group if self.source in demo.DEMOS else None
        return self.scorings.setdefault(self.source, Scoring(group=group))

    @property
    def assessment(self) -> Assessment:
        return self.assessments.setdefault(self.source, Assessment())

    @property
    def ledger_name(self) -> str | None:
        """A demo always keeps its own."""
        return self.dataset if self.source == OWN else None


_STATE = pydantic.TypeAdapter(State)


def state_to_json(state: State) -> str:
    return json.dumps(
        {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(state)}, indent=1
    )


def read_state(path: Path, label: str) -> State:
    """A saved workspace may come from anyone, so every field is checked."""
    limits.check_size(path, 16 * limits.METADATA_BYTES, "a workspace's state")
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FORMAT or not document["format_version"] <= FORMAT_VERSION:
            raise ValueError("a newer dpmerge, or another program, wrote it")
        state = _STATE.validate_python(document)
        _check(state)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        fault = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else str(error)
    else:
        return state
    raise InputError(
        f"{label}: this workspace cannot be read ({fault}). Upgrade dpmerge, or use another copy."
    )


def _check(state: State) -> None:
    rows = [*state.rows, *(state.previous_rows or ())]
    if unknown := {key for row in rows for key in row.cells} - COLUMNS.keys():
        raise ValueError(f"there is no column {min(unknown)}")
    if state.source not in (OWN, *demo.DEMOS):
        raise ValueError("source is unknown")
    if any(one.metric not in (None, *METRIC_KEYS) for one in state.scorings.values()):
        raise ValueError("metric is unknown")
    if (name := state.validation_file) is not None:
        inside = archive.safe_path(name)
        if inside is None or inside.name != name:
            raise ValueError("validation_file is not a plain file name")


class Workspace:
    def __init__(self, name: str) -> None:
        self.folder = storage.home() / "workspaces" / name
        self.files = self.folder / "files"
        self.validation_folder = self.folder / "validation"
        self.state_file = self.folder / STATE_FILE
        self.read_at = time.time()
        exists = self.state_file.exists()
        self.state = read_state(self.state_file, str(self.state_file)) if exists else State()

    def save(self) -> None:
        self.files.mkdir(parents=True, exist_ok=True)
        storage.write_atomically(self.state_file, state_to_json(self.state))

    def delete(self) -> None:
        """Removes all of this user's workspaces: `dpmerge app PORTFOLIO` makes further ones."""
        token = self.folder.name.partition("-")[0]
        for folder in self.folder.parent.glob("*"):
            if folder.name.partition("-")[0] == token:
                shutil.rmtree(folder)
        self.state = State()

    def set_rows(self, rows: list[Row]) -> None:
        """Replaces the table. The one before stays, with its files, for `undo`."""
        self.state.previous_rows, self.state.rows = self.state.rows, rows
        self.save()
        # The table that an export's recorded command reads.
        tables.write_runs_table(self.files / "runs.csv", [row.cells for row in rows])

    def undo(self) -> None:
        if self.state.previous_rows is not None:
            self.set_rows(self.state.previous_rows)

    def checkpoints(self) -> list[str]:
        """The stored checkpoints, as `file` cells name them."""
        found = (p for p in self.files.rglob("*") if p.suffix.lower() in sources.CHECKPOINTS)
        return sorted(path.relative_to(self.files).as_posix() for path in found if path.is_file())

    def certificates(self) -> list[str]:
        found = filter(certified.is_certificate, self.files.rglob("*.json"))
        return sorted(path.relative_to(self.files).as_posix() for path in found)

    def namesakes(self, file: str) -> list[str]:
        """The models' files that were uploaded under this name: 'a.pt', 'a (2).pt', …"""

        def first_name(name: str) -> str:
            return re.sub(r" \(\d+\)(?=\.\w+$)", "", sources.folded(name).rpartition("/")[2])

        files = [row.cells["file"] for row in self.state.rows if "file" in row.cells]
        same = [
            name for name in files if first_name(name) == sources.folded(file).rpartition("/")[2]
        ]
        return same if len({name.rpartition("/")[2] for name in same}) > 1 else []

    def draft(self) -> Draft:
        # Cells are looked up in this list, so they can name no file outside the workspace.
        known = {
            sources.folded(name): self.files / name
            for name in (*self.checkpoints(), *self.certificates())
        }
        rows = self.state.rows
        draft = build.build(rows, lambda name: known.get(sources.folded(name)), self.state.notices)
        notices = list(draft.portfolio.notices)
        files = {
            n: row.cells.get("file", "") for n, row in zip(build.names_of(rows), rows, strict=True)
        }
        waiting = {files[name] for name in draft.problems}
        for name, file in files.items():
            if name not in draft.problems and (later := waiting & set(self.namesakes(file))):
                message = (
                    f"{name} is the first file that was uploaded as {file}. A different one came "
                    f"later, and is {min(later)}. If the row describes that one, change its "
                    "file cell."
                )
                notices.append(Notice("same_file_name", message))
        portfolio = replace(draft.portfolio, source=self.files / "runs.csv", notices=tuple(notices))
        return replace(draft, portfolio=portfolio)
