// A table of text boxes. Each edit names its row and column, and is sent until the page has it.
import { element, setText } from "./store.js";

const PAGE = 100;
let clock = 0;

export function mountTable(root, { data, setStateValue }) {
  root.waiting = (root.waiting ?? []).filter((edit) => edit.at > data.applied);
  root.send = (edits) => {
    root.waiting.push(...edits.map((edit) => ({ ...edit, at: (clock = Math.max(clock + 1, Date.now())) })));
    setStateValue("edits", [...root.waiting]);
  };
  root.data = data;
  if (!root.body) build(root);
  draw(root);
}

function build(root) {
  const table = element("table", "", element("div", "dp-scroll", root));
  root.head = element("tr", "", element("thead", "", table));
  root.body = element("tbody", "", table);
  root.lines = new Map();
  // A cell is sent when it is left, so a reload asks first.
  window.addEventListener("beforeunload", (event) => {
    const typing = [...root.lines.values()].some((line) => [...line.boxes.values()].some((box) => box.editing));
    if (root.isConnected && typing) event.preventDefault();
  });
  root.most = PAGE;
  root.more = element("button", "dp-more", root);
  root.more.onclick = () => {
    root.most += PAGE;
    draw(root);
  };
}

function draw(root) {
  const { columns, rows } = root.data;
  const layout = JSON.stringify(columns);
  if (layout !== root.layout) {
    root.layout = layout;
    root.head.replaceChildren();
    element("th", "", root.head);
    for (const { label, help } of columns) element("th", "", root.head, { title: help, scope: "col" }).textContent = label;
  }
  const saved = new Map(rows.slice(0, root.most));
  const isWaiting = (id, column) => root.waiting.some((edit) => edit.row === id && edit.column === column);
  for (const [id, line] of root.lines) {
    const typing = [...line.boxes.values()].some((box) => box.editing || box === document.activeElement);
    const busy = typing || root.waiting.some((edit) => edit.row === id);
    if (!saved.has(id) && line !== root.blank && !busy) {
      line.remove();
      root.lines.delete(id);
    }
  }
  root.blank ??= addLine(root);
  // Only new lines are placed, since moving one would take the focus from it.
  let next = root.blank;
  for (const id of [...saved.keys()].reverse()) {
    if (!root.lines.has(id) && !isWaiting(id, null)) root.body.insertBefore(addLine(root, id), next);
    next = root.lines.get(id) ?? next;
  }
  [...root.body.children].forEach((line, at) => {
    if (line.layout !== layout) arrange(root, line);
    line.querySelector("button").setAttribute("aria-label", `Delete row ${at + 1}`);
    columns.forEach(({ name, label }) => {
      const box = line.boxes.get(name);
      box.setAttribute("aria-label", `${label}, row ${at + 1}`);
      if (!box.editing && !isWaiting(line.id_, name)) box.title = box.value = saved.get(line.id_)?.[name] ?? "";
    });
  });
  root.more.hidden = rows.length <= root.most;
  setText(root.more, `Show more of the ${rows.length} rows`);
}

function addLine(root, id = `new-${Date.now()}-${Math.random()}`) {
  const line = Object.assign(element("tr", "", root.body), { id_: id, boxes: new Map() });
  const remove = element("button", "", element("td", "", line), { title: "Delete this row", tabindex: -1 });
  remove.textContent = "✕";
  remove.onclick = () => {
    line.remove();
    root.lines.delete(id);
    root.send([{ row: id, column: null }]);
  };
  root.lines.set(id, line);
  return line;
}

function arrange(root, line) {
  const names = root.data.columns.map(({ name }) => name);
  line.layout = root.layout;
  for (const [name, box] of line.boxes) {
    if (names.includes(name)) continue;
    box.parentNode.remove();
    line.boxes.delete(name);
  }
  names.forEach((name, place) => line.boxes.has(name) || addBox(root, line, name, place));
}

function addBox(root, line, column, place) {
  const cell = line.insertCell(place + 1);
  const box = element("input", "", cell, { "data-column": column, autocomplete: "off", spellcheck: "false" });
  line.boxes.set(column, box);
  box.oninput = () => {
    box.editing = true;
    useBlank(root, line);
  };
  box.onblur = () => (box.editing = false);
  box.onchange = () => {
    box.editing = false;
    root.send([{ row: line.id_, column, text: box.value }]);
  };
  box.onkeydown = ({ key }) => {
    const other = { Enter: line.nextSibling, ArrowDown: line.nextSibling, ArrowUp: line.previousSibling }[key];
    other?.boxes.get(column).focus();
  };
  box.onfocus = () => box.select();
  box.onpaste = (event) => paste(root, line, column, event);
}

function useBlank(root, line) {
  if (line !== root.blank) return;
  root.blank = null;
  draw(root);
}

// Cells that were copied from a spreadsheet fill as many here.
function paste(root, line, column, event) {
  const text = event.clipboardData.getData("text/plain").replace(/\r?\n$/, "");
  if (!/[\t\n]/.test(text)) return;
  event.preventDefault();
  const names = root.data.columns.map(({ name }) => name);
  const edits = [];
  for (const row of text.split(/\r?\n/)) {
    const cells = row.split("\t");
    names.slice(names.indexOf(column), names.indexOf(column) + cells.length).forEach((name, at) => {
      Object.assign(line.boxes.get(name), { value: cells[at], editing: true });
      edits.push({ row: line.id_, column: name, text: cells[at] });
    });
    useBlank(root, line);
    line = line.nextSibling;
  }
  root.send(edits);
  for (const { row, column: name } of edits) root.lines.get(row).boxes.get(name).editing = false;
}
