// The buttons that steer a job.

import { call } from "./api.js";
import { h } from "./dom.js";
import { hasEnded } from "./parts.js";

export function controls(job, refresh) {
  if (hasEnded(job)) return null;
  const { minWorkers, maxWorkers, logicalWorkers, resizeMode } = job.spec;
  const send = (verb, fields) => call(`JobService/${verb}Job`, { name: job.name, ...fields }).then(refresh);
  const button = (label, onclick, style = "") => h(`button${style}`, { onclick, "data-key": label }, label);
  const atOnce = (verb) => button(verb, () => send(verb).catch((error) => alert(error.message)));

  function resize() {
    const field = (value) => h("input", { type: "number", min: 1, required: true, value });
    const [fewest, most] = [field(minWorkers), field(maxWorkers)];
    const note = resizeMode === "RESIZE_MODE_LIVE"
      ? `It trains on meanwhile, and can use up to ${logicalWorkers}.`
      : "It starts again at each new size.";
    ask(`Resize job ${job.id}`,
      [h("label.field", "Fewest workers", fewest), h("label.field", "Most workers", most), h("small", note)],
      h("button.primary", "Resize"),
      () => send("Resize", { minWorkers: fewest.valueAsNumber, maxWorkers: most.valueAsNumber }));
  }

  function cancel() {
    ask(`Cancel job ${job.id}?`, h("p", "It ends for good. To free its devices and go on later, pause it instead."),
      h("button.danger", "Cancel the job"), () => send("Cancel"));
  }

  return h("div.line",
    atOnce(job.state === "STATE_PAUSED" ? "Resume" : "Pause"),
    button("Resize", resize),
    button("Cancel", cancel, ".danger"));
}

/** A dialog that stays open, with the reason, if its action is refused. */
function ask(title, content, confirmation, action) {
  const problem = h("p.problem", { role: "alert" });
  function onsubmit(event) {
    event.preventDefault();
    action().then(() => dialog.close(), (error) => (problem.textContent = error.message));
  }
  const dialog = h("dialog.card", { "aria-label": title }, h("form.stack", { onsubmit },
    h("h2", title), content, problem,
    h("div.line", h("button.end", { type: "button", onclick: () => dialog.close() }, "Back"), confirmation)));
  dialog.addEventListener("close", () => dialog.remove());
  document.querySelector("main").append(dialog);
  dialog.showModal();
}
