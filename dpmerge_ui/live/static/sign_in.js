// Once a sign-in ends, Streamlit only says that it is connecting. This says why. The new sign-in
// happens in another tab, so that what was typed in this one stays.
import { saved } from "./leaving.js";
import { element } from "./store.js";

const FIELDS = "textarea, input[type=text]";
const TO_ARRIVE = 5000;
let [banner, rerun, last] = [null, null, null];

// The edit that found the sign-in ended never arrived, and a new session draws the saved text.
async function sendAgain(edit) {
  rerun();
  // Streamlit may rerun once more by itself, and the field is reset only after that.
  for (let turn = 0; edit && turn < 4; turn++) {
    await saved();
    if (last && last !== edit) return;
    typeIn(edit);
  }
}

function typeIn(edit) {
  const field = [...document.querySelectorAll(FIELDS)].find((one) => one.ariaLabel === edit.label);
  if (!field || field.value === edit.value || field === document.activeElement) return;
  // React notices a value only if it is set past its own setter.
  Reflect.set(Object.getPrototypeOf(field), "value", edit.value, field);
  field.dispatchEvent(new Event("input", { bubbles: true }));
  setTimeout(() => field.dispatchEvent(new Event("focusout", { bubbles: true })), 100);
}

async function check() {
  const connection = document.querySelector("[data-test-connection-state]")?.dataset.testConnectionState;
  if (connection !== "CONNECTED") {
    const response = await fetch("/dpmerge/signed-in").catch(() => null);
    if (response?.status === 401) banner.hidden = false;
  } else if (!banner.hidden) {
    banner.hidden = true;
    sendAgain(last);
  } else if (Date.now() - last?.time > TO_ARRIVE) last = null;
}

export function watchSignIn(setTriggerValue) {
  rerun = () => setTriggerValue("signed_in", Date.now());
  if (banner) return;
  addEventListener("change", ({ target }) => {
    if (target.matches(FIELDS)) last = { label: target.ariaLabel, value: target.value, time: Date.now() };
  }, true);
  banner = element("div", "", document.body, { role: "alert", hidden: "" });
  banner.style.cssText =
    "position:fixed;inset:0 0 auto;z-index:2000000;padding:1.2em;text-align:center;" +
    "font:16px system-ui,sans-serif;background:#fff3cd;color:#222";
  banner.append("Your sign-in has ended. What you typed is still here. ");
  const link = element("a", "", banner, { href: "/dpmerge/sign-in", target: "_blank" });
  link.textContent = "Sign in again in a new tab";
  banner.append(", then come back to this one.");
  setInterval(check, 2000);
}
