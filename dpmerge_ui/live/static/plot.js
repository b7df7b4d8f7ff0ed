// The Pareto plot. The star and the target are overlays, so a move redraws nothing and the zoom stays.
import { element, onReading, store } from "./store.js";
import { buildTarget, placeTarget } from "./target.js";

let loading;
function library() {
  return (loading ??= new Promise((resolve, reject) => {
    // Streamlit's own charts may have left another Plotly on the window.
    const script = element("script", "", document.head, { src: new URL("plotly.js", import.meta.url) });
    script.onload = () => resolve(window.Plotly);
    script.onerror = reject;
  }));
}

export async function mountPlot(root, component) {
  root.component = component;
  root.style.height = `${component.data.height}px`;
  if (!root.chart) build(root);
  const Plotly = await library();
  const { data } = root.component;
  const [red, green, blue] = getComputedStyle(root).color.match(/[\d.]+/g).map(Number);
  let text = data.figure;
  if (red + green + blue > 384) {
    for (const [light, dark] of data.dark) text = text.replaceAll(`"${light}"`, `"${dark}"`);
  }
  if (root.drawn === text) return;
  root.drawn = text;
  const figure = JSON.parse(text);
  figure.layout.font.family = getComputedStyle(root).fontFamily;
  if (root.axes !== data.axes) root.zoom = null;
  root.axes = data.axes;
  root.home = { x: [...figure.layout.xaxis.range], y: [...figure.layout.yaxis.range] };
  if (root.zoom) [figure.layout.xaxis.range, figure.layout.yaxis.range] = [root.zoom.x, root.zoom.y];
  const config = { displayModeBar: false, doubleClick: false, showTips: false };
  await Plotly.react(root.chart, figure.data, figure.layout, config);
  if (!root.listening) listen(root, Plotly);
  root.reset.hidden = !root.zoom;
  onReading("plot", () => place(root));
}

function build(root) {
  root.chart = element("div", "dp-chart", root, { role: "img", "aria-label": root.component.data.alt });
  buildTarget(root);
  root.star = element("div", "dp-star", root, { hidden: "" });
  root.star.innerHTML =
    '<svg viewBox="-12 -12 24 24"><path d="M0-11 2.9-4 10.5-3.4 4.7 1.5 6.5 8.9 0 4.9-6.5 8.9-4.7 1.5-10.5-3.4-2.9-4z"/></svg>';
  root.starLabel = element("b", "", root.star);
  root.reset = element("button", "dp-reset", root, { hidden: "" });
  root.reset.textContent = "Zoom out";
}

function listen(root, Plotly) {
  const { chart } = root;
  root.listening = true;
  chart.on("plotly_click", ({ points, event }) => {
    const id = modelAt(chart, event) ?? points[0].customdata;
    if (id) root.component.setTriggerValue("load", id);
  });
  chart.on("plotly_relayout", (change) => {
    if (Object.keys(change).some((key) => key.includes("range["))) {
      root.zoom = { x: [...chart.layout.xaxis.range], y: [...chart.layout.yaxis.range] };
      root.reset.hidden = false;
    }
  });
  chart.on("plotly_afterplot", () => {
    root.labels = null;
    place(root);
  });
  root.reset.onclick = chart.ondblclick = () => {
    root.zoom = null;
    root.reset.hidden = true;
    Plotly.relayout(chart, { "xaxis.range": [...root.home.x], "yaxis.range": [...root.home.y] });
  };
  new ResizeObserver(() => (chart.isConnected ? Plotly.Plots.resize(chart) : Plotly.purge(chart))).observe(root);
}

// Lines end in a model's dot, and one of their points may be nearer to the pointer than its centre.
function modelAt(chart, { clientX, clientY }) {
  const { xaxis, yaxis } = chart._fullLayout;
  const { left, top } = chart.getBoundingClientRect();
  const { x, y, customdata } = chart.data.find((trace) => trace.meta === "models");
  const far = x.map((_, at) =>
    Math.hypot(left + xaxis._offset + xaxis.d2p(x[at]) - clientX, top + yaxis._offset + yaxis.d2p(y[at]) - clientY),
  );
  const nearest = Math.min(...far);
  return nearest <= 7 ? customdata[far.indexOf(nearest)] : undefined;
}

function place(root) {
  const { reading } = store;
  const { xaxis, yaxis } = root.chart._fullLayout ?? {};
  const { star } = root;
  placeTarget(root);
  root.height = reading?.score.height ?? (reading?.rank === 0 ? root.height : null);
  star.hidden = !xaxis || reading?.across == null || root.height == null;
  if (star.hidden) return;
  const wanted = [xaxis.d2p(reading.across) || 0, yaxis.d2p(root.height)];
  const [x, y] = [xaxis, yaxis].map((axis, at) => Math.min(Math.max(wanted[at], 0), axis._length));
  const outside = x !== wanted[0] || y !== wanted[1];
  star.style.transform = `translate(${xaxis._offset + x}px, ${yaxis._offset + y}px)`;
  star.style.color = `var(--dp-${reading.method})`;
  star.classList.toggle("dp-rough", outside || reading.rank < 2);
  const [right, below] = freestCorner(root, xaxis._offset + x, yaxis._offset + y, x);
  star.classList.toggle("dp-right", right);
  star.classList.toggle("dp-below", below);
  root.starLabel.textContent = outside ? "Your merge (off the plot)" : "Your merge";
}

// Where the star's name covers least of the plot's own labels.
function freestCorner(root, x, y, fromAxis) {
  const [width, height] = [85, 22];
  if (!root.labels) {
    const origin = root.getBoundingClientRect();
    root.labels = [...root.chart.querySelectorAll(".annotation-text")].map((label) => {
      const box = label.getBoundingClientRect();
      return new DOMRect(box.x - origin.x, box.y - origin.y, box.width, box.height);
    });
  }
  const covered = ([right, below]) => {
    const [left, top] = [right ? x + 6 : x - width, below ? y + 4 : y - height - 4];
    if (top < 0 || (right ? left + width > root.clientWidth : fromAxis < width)) return 1e9;
    const overlap = (start, size, from, to) => Math.max(Math.min(start + size, to) - Math.max(start, from), 0);
    return root.labels.reduce(
      (sum, box) => sum + overlap(left, width, box.left, box.right) * overlap(top, height, box.top, box.bottom),
      0,
    );
  };
  const corners = [[false, false], [true, true], [true, false], [false, true]];
  return corners.reduce((best, corner) => (covered(corner) < covered(best) ? corner : best));
}
