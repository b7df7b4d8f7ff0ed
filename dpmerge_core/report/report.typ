// Lays out the blocks of blocks.py. Strings arrive as JSON, so none is read as markup.
#let blocks = json(bytes(sys.inputs.blocks))
#set document(title: blocks.first().text)
#set page(paper: "a4", margin: (x: 2cm, y: 1.9cm), numbering: "1 of 1")
#set text(size: 10.5pt, lang: "en", hyphenate: false, ligatures: false)
#set par(spacing: 0.9em)
#set list(spacing: 0.6em)
#show heading.where(level: 1): set block(above: 1.6em, below: 0.8em)
#show heading.where(level: 2): set block(above: 1.2em, below: 0.7em)
#show raw: set text(size: 8pt)

// typst does not break long words by itself.
#let plain(words) = {
  show regex("\S{19,}"): long => long.text.clusters().map(box).join()
  if words.starts-with(sys.inputs.open) { emph(words) } else { words }
}

#let grid-of(one, header) = {
  set text(size: 9.5pt)
  let cells(row, bold) = row.map(cell => if bold { strong(plain(cell)) } else { plain(cell) })
  table(
    columns: one.widths.map(width => width * 1fr),
    stroke: (x: none, y: 0.4pt + gray),
    inset: (x: 4pt, y: 4.5pt),
    ..if header { (table.header(..cells(one.rows.first(), true)),) },
    ..one.rows.slice(int(header)).map(row => cells(row, false)).flatten(),
  )
}

#for (at, one) in blocks.enumerate() {
  if one.kind == "title" { block(text(18pt, weight: "bold", plain(one.text))) }
  else if one.kind == "heading" { heading(level: 1, one.text) }
  else if one.kind == "subheading" { heading(level: 2, one.text) }
  else if one.kind == "text" { par(plain(one.text)) }
  else if one.kind == "note" { par(text(9pt, fill: luma(70), plain(one.text))) }
  else if one.kind == "figure" {
    block(width: 100%, inset: 11pt, stroke: 1pt, align(center, text(19pt, weight: "bold", plain(one.text))))
  }
  else if one.kind == "bullets" { list(..one.rows.map(row => plain(row.first()))) }
  else if one.kind == "table" { block(breakable: one.rows.len() > 9 or one.rows.flatten().join().len() > 700, grid-of(one, true)) }
  else if one.kind == "fields" { grid-of(one, false) }
  else if one.kind == "image" { image(str(at) + ".png", width: one.widths.first() * 100%, alt: one.text) }
  else if one.kind == "code" { raw(one.text, block: true) }
  else if one.kind == "break" { pagebreak() }
}
