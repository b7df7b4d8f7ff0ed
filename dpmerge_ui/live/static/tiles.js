// The figures above the plot. Every word comes from Python, and is set as text.
import { element, fromPage, onReading, setText } from "./store.js";

const TILES = ["certified", "score", "side"];
const FIELDS = ["label", "help", "value", "verdict", "foot"];

export function mountTiles(root, { data }) {
  if (!root.tiles) build(root);
  fromPage(data);
  onReading("tiles", (reading) => draw(root, reading));
}

function build(root) {
  root.tiles = TILES.map((name) => {
    const box = element("div", "dp-tile", root, { "data-tile": name });
    const head = element("div", "dp-head", box);
    const label = element("span", "", head);
    const icon = element("button", "dp-icon", head, { "aria-label": "Explain" });
    icon.textContent = "?";
    const help = element("span", "dp-help", head, { role: "tooltip" });
    const line = element("div", "dp-line", box);
    const [value, verdict] = ["dp-value", "dp-verdict"].map((kind) => element("span", kind, line));
    return { box, label, help, value, verdict, foot: element("div", "dp-foot", box) };
  });
  root.sentence = element("div", "dp-sentence", root);
}

function draw(root, reading) {
  TILES.forEach((name, at) => {
    const [nodes, tile] = [root.tiles[at], reading[name]];
    nodes.box.dataset.tone = tile.tone;
    // While a score is awaited, the last one stays, dimmed and marked.
    const last = nodes.value.textContent.replace(/^(≈ )?/, "≈ ");
    const value = tile.value ?? (/\d/.test(last) ? last : "…");
    for (const field of FIELDS) setText(nodes[field], field === "value" ? value : tile[field]);
  });
  setText(root.sentence, reading.sentence);
  root.sentence.dataset.tone = reading.failed ? "bad" : "";
}
