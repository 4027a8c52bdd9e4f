// Keeps a view fresh, and tells the user while it cannot.

const INTERVAL_MS = 2000;
const REST_PER_WORK = 10; // a slow job manager is asked less often

const troubles = new Map();

/**
 * Runs `refresh` now and then again, until `signal` aborts. A hidden tab rests.
 * `refresh` may return the milliseconds to its next run, or Infinity. Returns a function that runs it at once.
 */
export function poll(signal, refresh) {
  let timer;
  let isRunning = false;
  let isWanted = false;

  async function run() {
    clearTimeout(timer);
    isWanted = isRunning;
    if (isRunning || signal.aborted || document.hidden) return;
    isRunning = true;
    const began = performance.now();
    let delay = INTERVAL_MS;
    try {
      delay = Math.max((await refresh()) ?? delay, Math.min(REST_PER_WORK * (performance.now() - began), 10_000));
      report(run, null);
    } catch (error) {
      if (!error.code) reportError(error); // a fault of the page's own
      if (!signal.aborted) report(run, error.message);
    }
    isRunning = false;
    if (isWanted) run();
    else if (delay !== Infinity) timer = setTimeout(run, delay);
  }

  document.addEventListener("visibilitychange", run, { signal });
  signal.addEventListener("abort", () => report(run, null));
  queueMicrotask(run);
  return run;
}

function report(source, message) {
  if (message) troubles.set(source, message);
  else troubles.delete(source);
  const banner = document.getElementById("trouble");
  const [first] = troubles.values();
  const text = first ? `${first} What you see may be out of date; the page keeps trying.` : "";
  banner.hidden = !first;
  if (banner.textContent !== text) banner.textContent = text;
}
