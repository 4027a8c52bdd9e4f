// What a running job's Python processes are doing.

import { actionButton } from "./actions.js";
import { call } from "./api.js";
import { h, show } from "./dom.js";
import { card, nothing } from "./parts.js";

/** Returns a function that shows the card for a job. Reading stacks costs its nodes time, so that waits for a click. */
export function stacksCard(root) {
  let content = null;

  return function draw(job) {
    async function read() {
      const { workers } = await call("TunnelService/GetStacks", { name: job.name });
      const text = workers.map(described).join("\n\n");
      content = { text, at: new Date().toLocaleTimeString() };
      draw(job);
    }
    show(root, job.state === "STATE_RUNNING" && card("Stacks",
      h("div", actionButton("stacks", content ? "Read them again" : "Show stacks", read, ".plain", "Reading the stacks")),
      content
        ? [h("pre.terminal", { tabindex: 0 }, content.text), h("small", `Read at ${content.at}.`)]
        : nothing("See where each worker is, as when a job seems to hang. It is not stopped for that.")));
  };
}

function described(worker) {
  const name = worker.dataWorker ? `Data worker ${worker.rank + 1}` : `Worker ${worker.rank}`;
  const lines = [`${name}, on ${worker.node}`];
  if (worker.error || !worker.processes.length) lines.push(`  ${worker.error || "It has no Python process."}`);
  for (const process of worker.processes) {
    lines.push(`  Process ${process.pid}: ${process.command}`);
    if (process.error) lines.push(`    ${process.error}`);
    for (const thread of process.threads) {
      lines.push(`    ${thread.name} (${thread.active ? "running" : "waiting"})`);
      lines.push(...thread.frames.map((frame) => `      ${frame.function} (${frame.file}:${frame.line})`));
    }
  }
  return lines.join("\n");
}
