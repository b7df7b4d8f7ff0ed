"""A document as plain values. Both renderers print every string as it is."""

from collections.abc import Sequence
from dataclasses import dataclass

OPEN = "Open: not answered"


@dataclass(frozen=True)
class Block:
    # title, heading, subheading, text, note, figure, bullets, table, fields, image, code, break
    kind: str
    text: str = ""
    rows: Sequence[Sequence[str]] = ()  # a table's first row is its header
    widths: Sequence[float] = ()  # shares of the page's width
    png: bytes = b""


def bullets(items: Sequence[str]) -> Block:
    return Block("bullets", rows=[[item] for item in items])


def table(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    first: float = 2.0,
    widths: Sequence[float] = (),
) -> Block:
    widths = widths or [first, *[1.0] * (len(header) - 1)]
    return Block("table", rows=[header, *rows], widths=[width / sum(widths) for width in widths])


def fields(pairs: Sequence[tuple[str, str]]) -> Block:
    return Block("fields", rows=pairs, widths=[0.38, 0.62])


def image(png: bytes, description: str, width: float = 1.0) -> Block:
    return Block("image", description, widths=[width], png=png)
