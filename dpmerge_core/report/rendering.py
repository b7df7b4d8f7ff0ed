"""Blocks as PDF, through typst, and as DOCX. Neither needs a browser or a system package."""

import io
import json
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dpmerge_core.report.blocks import OPEN, Block

_PAGE_CM = 17.0


def _printable(block: Block) -> Block:
    """XML has no place for control characters or lone surrogates."""

    def clean(text: str) -> str:
        return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", " ", text)

    return replace(
        block, text=clean(block.text), rows=[list(map(clean, row)) for row in block.rows]
    )


def pdf(blocks: Sequence[Block]) -> bytes:
    import typst

    with tempfile.TemporaryDirectory() as folder:
        template = shutil.copy(Path(__file__).with_name("report.typ"), folder)
        for at, block in enumerate(blocks):
            if block.png:
                Path(folder, f"{at}.png").write_bytes(block.png)
        listed = [{**vars(_printable(block)), "png": None} for block in blocks]
        made = typst.compile(
            template, root=folder, sys_inputs={"blocks": json.dumps(listed), "open": OPEN}
        )
    assert isinstance(made, bytes)
    return made


def docx(blocks: Sequence[Block]) -> bytes:
    from docx import Document
    from docx.shared import Cm, Pt, RGBColor

    document = Document()
    section = document.sections[0]
    section.page_width, section.page_height = Cm(21), Cm(29.7)
    section.left_margin = section.right_margin = Cm(2)
    section.top_margin = section.bottom_margin = Cm(1.8)
    for name, size in {"Normal": 10, "Title": 18, "Heading 1": 14, "Heading 2": 11.5}.items():
        style: Any = document.styles[name]
        style.font.size, style.font.color.rgb = Pt(size), RGBColor(0, 0, 0)
        style.paragraph_format.space_after, style.paragraph_format.line_spacing = Pt(5), 1
    properties = document.core_properties
    properties.title, properties.author, properties.comments = _printable(blocks[0]).text, "", ""
    for block in map(_printable, blocks):
        _add(document, block)
    out = io.BytesIO()
    document.save(out)
    return out.getvalue()


def _add(document: Any, block: Block) -> None:
    from docx.enum.text import WD_ALIGN_PARAGRAPH
    from docx.shared import Cm, Pt

    if block.kind in ("title", "heading", "subheading"):
        document.add_heading(block.text, ("title", "heading", "subheading").index(block.kind))
    elif block.kind in ("table", "fields"):
        _add_table(document, block)
    elif block.kind == "bullets":
        for (item,) in block.rows:
            document.add_paragraph(item, "List Bullet")
    elif block.kind == "image":
        picture = document.add_picture(io.BytesIO(block.png), Cm(_PAGE_CM * block.widths[0]))
        picture._inline.docPr.set("descr", block.text)
    elif block.kind == "break":
        document.add_page_break()
    else:
        paragraph = document.add_paragraph()
        run = paragraph.add_run(block.text)
        run.italic, run.bold = block.text.startswith(OPEN), block.kind == "figure"
        run.font.size = Pt({"figure": 18, "note": 8.5, "code": 8}.get(block.kind, 10))
        if block.kind == "code":
            run.font.name = "Courier New"
        if block.kind == "figure":
            paragraph.alignment = WD_ALIGN_PARAGRAPH.CENTER


def _add_table(document: Any, block: Block) -> None:
    from docx.oxml import OxmlElement
    from docx.shared import Cm, Pt

    table = document.add_table(0, len(block.widths), "Table Grid")
    table.autofit = False
    for column, share in zip(table.columns, block.widths, strict=True):
        column.width = Cm(_PAGE_CM * share)
    for at, texts in enumerate(block.rows):
        row, header = table.add_row(), block.kind == "table" and not at
        if header:
            row._tr.get_or_add_trPr().append(OxmlElement("w:tblHeader"))
        for cell, text in zip(row.cells, texts, strict=True):
            paragraph = cell.paragraphs[0]
            paragraph.paragraph_format.space_before = paragraph.paragraph_format.space_after = Pt(2)
            paragraph.paragraph_format.keep_with_next = header
            run = paragraph.add_run(text)
            run.bold, run.italic, run.font.size = header, text.startswith(OPEN), Pt(9)
    document.add_paragraph().paragraph_format.space_after = Pt(0)


RENDERERS = {".pdf": pdf, ".docx": docx}
