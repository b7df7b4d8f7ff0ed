// A tick box, a slider, a typed weight and a lock for each model. Past eight, a table.
import { element, estimates, isCurrent, moves, setText, show, store } from "./store.js";

const LOCK =
  '<svg viewBox="0 0 16 16" aria-hidden="true"><rect x="3" y="7" width="10" height="7" rx="1.5"/>' +
  '<path d="M5.2 7V4.8a2.8 2.8 0 0 1 5.6 0V7" fill="none"/></svg>';
const TOGGLE_LOCK = Symbol();

export function mountSliders(root, { data, setTriggerValue }) {
  store.refresh = () => setTriggerValue("moved", Date.now());
  if (root.dataset.token !== data.token) build(root, data);
  else if (!isCurrent(data)) return;
  store.token = data.token;
  root.style.setProperty("--dp-method", `var(--dp-${data.method})`);
  root.rows.forEach((row, at) => {
    row.slider.max = data.stops;
    setText(row.facts, data.facts[at]);
  });
  draw(root, data.sliders);
}

function build(root, data) {
  store.held = false;
  root.replaceChildren();
  root.dataset.token = data.token;
  root.classList.toggle("dp-table", data.names.length > 8);
  const list = element("div", "dp-rows", root, { role: "group", "aria-label": "Weights" });
  root.problem = element("div", "dp-problem", root, { role: "alert" });
  root.rows = data.names.map((name, index) => buildRow(root, list, name, index));
}

function buildRow(root, list, name, index) {
  const line = element("div", "dp-row", list);
  const label = element("label", "dp-label", line, { title: name });
  const tick = element("input", "", label, { type: "checkbox", "aria-label": `Use ${name}` });
  element("b", "", label).textContent = name;
  const facts = element("span", "dp-facts", label);
  const slider = element("input", "dp-range", line, { type: "range", "aria-label": `Weight of ${name}` });
  const box = element("span", "dp-typed", line);
  const typed = element("input", "", box, { inputmode: "decimal", "aria-label": `Percent for ${name}` });
  box.append("%");
  const lock = element("button", "dp-lock", line, {
    "aria-label": `Lock ${name}`,
    title: "Keep this weight while the others move",
  });
  lock.innerHTML = LOCK;

  // A drag starts from the weights at its start, so the others' proportions survive a trip to 100%.
  // The state is read when a request leaves, since an earlier change may still be under way.
  let start = null;
  const send = (change, commit, from = {}) =>
    moves.send({
      passing: !commit,
      body() {
        from.state ??= root.state;
        const asked = change === TOGGLE_LOCK ? { lock: !from.state[index].locked } : change;
        return { ...asRequest(from.state), index, ...asked, commit };
      },
      done: (reply) => received(root, reply, commit),
    });
  const release = () => {
    if (start) send({ position: +slider.value }, true, start);
    start = root.dragged = null;
    store.held = false;
  };
  slider.oninput = () => {
    start ??= {};
    store.held = true;
    root.dragged = slider;
    fill(slider);
    send({ position: +slider.value }, false, start);
  };
  // A drag that ends where it began fires no change.
  slider.onchange = slider.onpointerup = slider.onblur = release;
  tick.onchange = () => send({ tick: tick.checked }, true);
  lock.onclick = () => send(TOGGLE_LOCK, true);
  typed.onfocus = () => typed.select();
  typed.oninput = () => (typed.editing = true);
  typed.onblur = () => (typed.editing = false);
  typed.onchange = () => {
    typed.editing = false;
    send({ typed: typed.value }, true);
  };
  return { tick, facts, slider, typed, lock };
}

function asRequest(state) {
  return {
    weights: state.map((one) => one.weight),
    locked: state.flatMap((one, at) => (one.locked ? [at] : [])),
  };
}

function received(root, reply, commit) {
  setText(root.problem, reply.error ?? "");
  if (reply.error) {
    root.dragged = null;
    return draw(root, root.state);
  }
  draw(root, reply.sliders);
  show(reply.reading);
  if (reply.reading.rank === 0) {
    estimates.send({
      passing: true,
      body: () => asRequest(root.state),
      done: (found) => found.error || show({ ...store.reading, ...laterScore(found) }),
    });
  }
  if (commit) {
    store.committed = reply.stamp;
    clearTimeout(root.timer);
    root.timer = setTimeout(refreshWhenQuiet, 200, root);
  }
}

// A rerun would interrupt what a click elsewhere has just started, such as a page switch.
let clicked = 0;
addEventListener("pointerdown", ({ target }) => {
  if (target.closest("a, button") && !target.closest(".dp")) clicked = Date.now();
});

function refreshWhenQuiet(root) {
  const running = document.querySelector('[data-test-script-state="running"]');
  if (Date.now() - clicked < 700 || (running && Date.now() - clicked < 5000)) {
    root.timer = setTimeout(refreshWhenQuiet, 200, root);
  } else if (root.isConnected) {
    store.refresh();
  }
}

// The thumb may have moved on. Then ε stays the newest, and only the marked score is taken.
function laterScore(found) {
  const now = store.reading;
  if (now.key === found.key) return found;
  return now.rank === 2 ? {} : { score: found.score };
}

function draw(root, state) {
  root.state = state;
  root.rows.forEach(({ tick, slider, typed, lock }, at) => {
    const { weight, position, text, locked, movable } = state[at];
    tick.checked = weight !== null;
    if (slider !== root.dragged) slider.value = position;
    slider.setAttribute("aria-valuetext", `${text}%`);
    fill(slider);
    if (!typed.editing) typed.value = text;
    slider.disabled = typed.disabled = !movable;
    lock.disabled = weight === null;
    lock.setAttribute("aria-pressed", locked);
  });
}

function fill(slider) {
  slider.style.setProperty("--dp-fill", `${(100 * slider.value) / slider.max}%`);
}
