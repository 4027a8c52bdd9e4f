// Starts a notebook, and links to one. Its pages are served on another origin, since they are the job's code.

import { ask } from "./actions.js";
import { call, now } from "./api.js";
import { h, show } from "./dom.js";
import { span } from "./format.js";
import { card } from "./parts.js";

const RENEW_MS = 5 * 60_000; // half of a link's life

export const newNotebookButton = () => h("button", { onclick: askForNotebook }, "New notebook");

function askForNotebook() {
  const requestId = crypto.getRandomValues(new Uint32Array(4)).join("-"); // so that a retry makes no second job

  async function submit({ title, gpus, share }) {
    if (!Number.isInteger(gpus.valueAsNumber) || gpus.valueAsNumber < 0) throw new Error("Give a whole number of devices, from 0.");
    if (share.validity.badInput || (share.value && !(share.valueAsNumber > 0))) {
      throw new Error("Give the memory in GiB, such as 4 or 0.5, or leave it empty.");
    }
    const spec = {
      interactive: "INTERACTIVE_NOTEBOOK",
      displayName: title.value,
      gpus: gpus.valueAsNumber,
      gpuMemoryBytes: Math.ceil((share.valueAsNumber || 0) * 2 ** 30),
    };
    const job = await call("JobService/CreateJob", { job: { spec }, requestId });
    location.hash = `#/jobs/${job.id}`;
  }

  ask("New notebook", [
    h("label.field", "Name", h("input", { name: "title", value: "notebook", maxlength: 100 })),
    h("label.field", "Devices", h("input", { name: "gpus", type: "number", min: 0, max: 64, value: 1 })),
    h("label.field", "A share of each, in GiB",
      h("input", { name: "share", type: "number", min: 0, step: "any", placeholder: "Whole devices" })),
    h("small", "It queues like any job, and starts in an empty folder. Once it is idle for long, it is paused and keeps its files."),
  ], h("button.primary", "Start the notebook"), submit);
}

/** Returns a function that shows the way into a job that is a shell or a notebook. */
export function wayInCard(root) {
  let link = null;

  async function opener(job) {
    if (job.state === "STATE_PAUSED") return h("p", "Resume it to go on with its files.");
    if (job.state !== "STATE_RUNNING") return h("p", "It can be opened once it runs.");
    if (!link || Date.parse(link.expireTime) - now() < RENEW_MS) {
      link = await call("TunnelService/CreateNotebookLink", { name: job.name }).catch((error) => {
        if (error.code !== "FAILED_PRECONDITION") throw error; // it has just stopped
      });
    }
    const href = link && (link.origin || `${location.protocol}//${location.hostname}:${link.port}`) + link.path;
    return href && h("p", h("a.opens", { href, target: "_blank", rel: "noopener noreferrer" }, "Open the notebook"));
  }

  return async (job, hasEnded) => {
    const isNotebook = job.spec.interactive === "INTERACTIVE_NOTEBOOK";
    if (hasEnded || !(isNotebook || job.spec.interactive === "INTERACTIVE_SHELL")) return show(root);
    return show(root, card(isNotebook ? "Notebook" : "Shell", null,
      job.idlePauseTime && h("p.problem", { role: "status" },
        `It is idle, and will be paused in ${span(null, job.idlePauseTime)} unless it is used. Its files are kept.`),
      isNotebook ? await opener(job) : h("p", h("code", `elastrain attach ${job.id}`), " joins it.")));
  };
}
