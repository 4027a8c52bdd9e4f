// A job's log and outputs. If it has started again from the top, each run has its own.

import { h, show } from "./dom.js";
import { logCard } from "./log.js";
import { outputsCard } from "./outputs.js";
import { card, hasEnded, nothing, options } from "./parts.js";

/** Fills the three roots. Returns a function that takes the job whenever that has been read again. */
export function runCards({ chooser, log, outputs }, signal) {
  let chosen = ""; // none: follow the latest
  let job;
  const [restartLog, restartOutputs] = [restarter(log, signal), restarter(outputs, signal)];

  function onchange({ target }) {
    chosen = target.value;
    update(job);
  }

  function update(latest) {
    job = latest;
    const run = Number(chosen) || job.run;
    const runs = Array.from({ length: job.run }, (_, index) => job.run - index)
      .map((each) => (each === job.run ? ["", `Run ${each}, the latest`] : [`${each}`, `Run ${each}`]));
    show(chooser, job.run > 1 && !job.filesExpired && h("div.card.line",
      h("span", "It has started again from the top. Each run has its own log and outputs."),
      h("select.end", { "aria-label": "Run", onchange }, options(runs, chosen))));
    if (job.filesExpired) {
      restartLog("gone", () => {});
      restartOutputs("gone", () => show(outputs, card("Log and outputs", null, nothing(job.filesRemoval))));
      return;
    }
    const isOver = () => run < job.run || hasEnded(job);
    const areSettled = run < job.run || job.workers.length === 0;
    restartLog(run, (until) => logCard(log, until, job, run, isOver));
    restartOutputs(`${run} ${areSettled && (run < job.run || job.state)}`,
      (until) => outputsCard(outputs, until, job, run, areSettled));
  }

  return update;
}

/** Returns a function that empties `root` and starts a card anew, whenever it is given another key. */
function restarter(root, signal) {
  let [current, leaving] = [null, new AbortController()];
  return (key, start) => {
    if (key === current) return;
    leaving.abort();
    [current, leaving] = [key, new AbortController()];
    show(root);
    start(AbortSignal.any([signal, leaving.signal]));
  };
}
