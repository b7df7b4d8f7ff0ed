"""A row of metadata, as it was read and as a workspace keeps it."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """What one source says about one model, as text under the columns' own names."""

    origin: str
    cells: Mapping[str, str]
