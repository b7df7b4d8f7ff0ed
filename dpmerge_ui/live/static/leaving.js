// Leaving a page stops its rerun, and with it the saving of a field that was just left. So after
// typing, a click that leaves waits until that rerun is over, or is well under way.
const LEAVES = 'a[href]:not([target=_blank], [download]), [class*="st-key-next_"] button';
const [TO_START, TO_SAVE] = [1000, 5000];
let typed = null;

const isRunning = () => !!document.querySelector('[data-test-script-state="running"]');
const pause = () => new Promise((resolve) => setTimeout(resolve, 30));

export async function saved(edit) {
  const since = Date.now();
  while (!isRunning() && Date.now() - since < TO_START) await pause();
  while (isRunning() && Date.now() - since < TO_SAVE) await pause();
  if (typed === edit) typed = null;
}

addEventListener("change", ({ target }) => {
  if (!target.matches("input:not([type=file], [type=range]), textarea")) return;
  typed = {};
  typed.saved = saved(typed);
}, true);

addEventListener("click", async (event) => {
  const link = event.target.closest?.(LEAVES);
  if (!link || !typed) return;
  event.preventDefault();
  event.stopPropagation();
  while (typed) await typed.saved;
  (link.isConnected ? link : [...document.links].find((one) => one.href === link.href))?.click();
}, true);
