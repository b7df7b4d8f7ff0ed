"""A row of metadata, as it was read and as a workspace keeps it."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Row:
    """What one source says about one model, as text under the columns' own names."""

    origin: str
    cells: Mapping[str, str]
    # In a workspace: what an edit finds the row by, and the columns that were typed in the app.
    id: str = field(default="", compare=False)
    typed: tuple[str, ...] = field(default=(), compare=False)
