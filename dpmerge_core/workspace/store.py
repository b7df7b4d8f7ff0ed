"""A workspace's folder and its state file."""

import json
import re
import secrets
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from dpmerge_core import storage
from dpmerge_core.messages import InputError, Notice
from dpmerge_core.portfolio import build, sources, tables
from dpmerge_core.portfolio.build import Draft
from dpmerge_core.portfolio.columns import Row
from dpmerge_core.portfolio.validation import Validation, load_validation

FORMAT = "dpmerge-workspace"
FORMAT_VERSION = 1
OWN = "own"


def new_token() -> str:
    return secrets.token_hex(16)


def is_token(text: object) -> bool:
    return isinstance(text, str) and bool(re.fullmatch(r"[0-9a-f]{32}", text))


@dataclass
class Settings:
    """Where the Merge page's controls stand. `weights` holds the ticked models."""

    target: float
    method: str = "lc"
    weights: dict[str, float] = field(default_factory=dict)
    delta: float = 1e-5
    basis: str = "certified"


@dataclass
class State:
    source: str = "repeated"  # a demo's name, or OWN
    rows: list[Row] = field(default_factory=list)
    previous_rows: list[Row] | None = None
    notices: list[Notice] = field(default_factory=list)
    validation_file: str | None = None
    validation_label: str | None = None
    validation_public: bool = False
    settings: dict[str, Settings] = field(default_factory=dict)


def state_from_json(document: dict[str, Any]) -> State:
    def rows(entries: list[Any]) -> list[Row]:
        return [Row(**entry) for entry in entries]

    known = {key: value for key, value in document.items() if not key.startswith("format")}
    state = State(**known)
    state.rows = rows(state.rows)
    state.previous_rows = None if state.previous_rows is None else rows(state.previous_rows)
    state.notices = [Notice(**entry) for entry in document["notices"]]
    state.settings = {name: Settings(**entry) for name, entry in document["settings"].items()}
    return state


class Workspace:
    def __init__(self, name: str) -> None:
        self.folder = storage.home() / "workspaces" / name
        self.files = self.folder / "files"
        self.validation_folder = self.folder / "validation"
        self.state_file = self.folder / "workspace.json"
        self.state = self._read() if self.state_file.exists() else State()

    def _read(self) -> State:
        try:
            document = json.loads(self.state_file.read_bytes())
            if document["format_version"] > FORMAT_VERSION:
                raise ValueError("a newer dpmerge wrote it")
            return state_from_json(document)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.state_file}: cannot be read ({error}). Upgrade dpmerge, or move the file "
                "away to start afresh."
            ) from None

    def save(self) -> None:
        self.files.mkdir(parents=True, exist_ok=True)
        document = {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self.state)}
        storage.write_atomically(self.state_file, json.dumps(document, indent=1))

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

    def draft(self) -> Draft:
        # Cells are looked up in this list, so they can name no file outside the workspace.
        known = {sources.folded(name): self.files / name for name in self.checkpoints()}
        draft = build.build(
            self.state.rows, lambda name: known.get(sources.folded(name)), self.state.notices
        )
        return replace(draft, portfolio=replace(draft.portfolio, source=self.files / "runs.csv"))

    def validation(self) -> Validation | None:
        state = self.state
        if state.validation_file is None:
            return None
        path = self.validation_folder / state.validation_file
        return load_validation(path, label=state.validation_label, public=state.validation_public)
