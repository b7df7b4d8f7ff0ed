// The state that the parts share, and the requests that change it. No figure is computed here.

export const store = { reading: null, token: null, held: false, committed: 0, refresh() {}, aim() {} };
const views = {};

export function onReading(name, view) {
  views[name] = view;
  if (store.reading) view(store.reading);
}

export function show(reading) {
  // An exact reading is not replaced by a rougher one of the same merge.
  if (store.reading?.key === reading.key && store.reading.rank > reading.rank) return;
  store.reading = reading;
  for (const view of Object.values(views)) view(reading);
}

// A rerun that began before the last move was saved knows only the weights before it.
export function isCurrent(data) {
  return !store.held && !moves.busy && data.stamp >= store.committed;
}

export function fromPage(data) {
  if (isCurrent(data)) show(data.reading);
}

// One request is in flight at a time. Of those that wait, a drag's are replaced by the newest.
function channel(path) {
  const self = { busy: false, waiting: [] };
  self.send = async (job) => {
    if (self.waiting.at(-1)?.passing) self.waiting.pop();
    self.waiting.push(job);
    if (self.busy) return;
    self.busy = true;
    while ((job = self.waiting.shift())) {
      let reply;
      try {
        const body = JSON.stringify({ token: store.token, ...job.body() });
        const response = await fetch(`/dpmerge/${path}`, { method: "POST", body });
        reply = await response.json();
        if (response.status === 404) store.refresh();
      } catch {
        reply = { error: "dpmerge does not answer, so the figures are for the weights as shown." };
      }
      job.done(reply);
    }
    self.busy = false;
  };
  return self;
}

export const moves = channel("move");
export const estimates = channel("estimate");

export function element(tag, className, parent, attributes = {}) {
  const made = parent.appendChild(document.createElement(tag));
  made.className = className;
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}
