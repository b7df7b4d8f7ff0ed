// Chooses which of the page's finished points is shown. It works out no figure, and writes no text.
"use strict";

function start(slider) {
  const [back, less, more] = ["back", "less", "more"].map((id) => document.getElementById(id));
  const parts = document.querySelectorAll("[data-point]");
  const stops = [...slider.querySelectorAll("[data-x]")];
  const proposal = stops.findIndex((stop) => stop.classList.contains("proposed"));
  const last = stops.length - 1;
  let shown;

  function show(wanted) {
    const at = Math.max(0, Math.min(wanted, last));
    if (at === shown) return;
    shown = at;
    for (const part of parts) part.toggleAttribute("hidden", part.dataset.point !== String(at));
    slider.setAttribute("aria-valuenow", at);
    slider.setAttribute("aria-valuetext", stops[at].dataset.said);
    back.hidden = at === proposal;
    // A button that is disabled outright would drop the keyboard's focus.
    less.setAttribute("aria-disabled", at === 0);
    more.setAttribute("aria-disabled", at === last);
  }

  // Points can share an ε. In the plot their height tells them apart; on the track the proposal wins.
  function follow(event) {
    const box = slider.firstElementChild.getBoundingClientRect();
    const inPlot = slider.children.length > 1 && event.clientY < box.bottom;
    const distances = stops.map(({ dataset: { x, y } }, at) => {
      const across = Math.abs(box.left + (box.width * x) / 100 - event.clientX);
      const up = Math.abs(box.top + (box.height * y) / 100 - event.clientY);
      return inPlot ? across + up / 10 : across - 3 * (at === proposal);
    });
    show(distances.indexOf(Math.min(...distances)));
  }

  let before;
  slider.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    before = shown;
    slider.setPointerCapture(event.pointerId);
    follow(event);
  });
  slider.addEventListener("pointermove", (event) => {
    if (slider.hasPointerCapture(event.pointerId)) follow(event);
  });
  // The finger was scrolling the page.
  slider.addEventListener("pointercancel", () => show(before ?? shown));
  slider.addEventListener("keydown", (event) => {
    const to = {
      ArrowLeft: shown - 1, ArrowDown: shown - 1, ArrowRight: shown + 1, ArrowUp: shown + 1,
      PageDown: shown - 5, PageUp: shown + 5, Home: 0, End: last,
    }[event.key];
    if (to === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    show(to);
  });
  document.addEventListener("keydown", (event) => event.key === "Escape" && show(proposal));
  less.addEventListener("click", () => show(shown - 1));
  more.addEventListener("click", () => show(shown + 1));
  back.addEventListener("click", () => {
    show(proposal);
    slider.focus({ preventScroll: true });
  });

  const role = { role: "slider", tabindex: 0, "aria-valuemin": 0, "aria-valuemax": last };
  for (const [name, value] of Object.entries(role)) slider.setAttribute(name, value);
  less.disabled = more.disabled = document.querySelector(".live").hidden = false;
  show(proposal);
}

document.querySelectorAll("#slider").forEach(start);
