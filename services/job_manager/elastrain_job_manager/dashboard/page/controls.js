// The buttons that steer a job.

import { actionButton, ask } from "./actions.js";
import { call } from "./api.js";
import { h } from "./dom.js";
import { duration } from "./format.js";
import { checkbox, hasEnded } from "./parts.js";

export function controls(job, refresh) {
  const send = (verb, fields) => call(`JobService/${verb}Job`, { name: job.name, ...fields }).finally(refresh);
  if (hasEnded(job)) {
    return job.outOfTime && !job.filesExpired && actionButton("more time", "Resume", () => giveTime(job, send));
  }
  const [label, toggle] = job.state === "STATE_PAUSED" ? ["Resume", resume] : ["Pause", pause];
  return h("div.line",
    actionButton("pause", label, () => toggle(job, send)),
    actionButton("resize", "Resize", () => resize(job, send)),
    actionButton("cancel", "Cancel", () => cancel(job, send), ".danger"));
}

/** The job manager decides whether work would be lost, since what the page shows may be seconds old. */
async function pause(job, send) {
  const insist = (cause) => ask(`Pause job ${job.id}, and lose work?`, h("p", cause),
    h("button.danger", "Pause and lose work"), () => send("Pause", { force: true }));
  if (job.pauseRequested) return insist(`${job.stopLosesWork ? "It is being frozen" : "It is saving a checkpoint"}, and pauses by itself after that.`);
  if (job.checkpointError || job.freezeRefusal) return pauseUnsaved(job, send);
  try {
    await send("Pause");
  } catch (error) {
    const { pauseLosesWork, inexactResumeReason } = await call("JobService/GetJob", { name: job.name });
    if (error.code !== "FAILED_PRECONDITION" || !(pauseLosesWork || inexactResumeReason)) throw error;
    if (job.spec.interactive !== "INTERACTIVE_UNSPECIFIED") return insist("The programs in it end. Its files are kept.");
    insist(inexactResumeReason || "It has nothing to resume from, so Resume would start it again from the top.");
  }
}

/** The cause may have been put right, so the way that loses nothing stays open. */
function pauseUnsaved(job, send) {
  const [failure, loss] = job.checkpointError
    ? [`Its latest checkpoint could not be saved: ${job.checkpointError}`, "the work since its last checkpoint"]
    : [`It could not be frozen, because ${job.freezeRefusal}.`, "its work"];
  ask(`Pause job ${job.id}?`, [
    h("p", `${failure} It tries again, and runs on if that fails.`),
    h("label", checkbox("force"), ` Stop it anyway, and lose ${loss}.`),
  ], h("button.primary", "Pause the job"), ({ force }) => send("Pause", { force: force.checked }));
}

async function resume(job, send) {
  // The cause of a hold may have been put right, so the exact way stays open.
  const { held, reason } = job.held ? job : await send("Resume");
  if (!held) return;
  ask(`Resume job ${job.id}?`, [
    h("p", reason),
    h("label", checkbox("inexact"), " Resume inexactly: its weights may then differ from those of a run that never stopped."),
  ], h("button.primary", "Resume the job"), async ({ inexact }) => {
    const after = await send("Resume", { inexact: inexact.checked });
    if (after.held) throw new Error("It cannot go on exactly, and is still paused.");
  });
}

function giveTime(job, send) {
  const field = h("input", { name: "hours", type: "number", min: 0, step: "any" });
  const used = duration(parseFloat(job.spec.timeLimit));
  ask(`Resume job ${job.id}?`,
    [h("label.field", "New time limit, in hours", field), h("small", `It counts the ${used} that the job has had.`)],
    h("button.primary", "Resume the job"), ({ hours }) => {
      if (!(hours.valueAsNumber > 0)) throw new Error("Give a number of hours, such as 8 or 0.5.");
      return send("Resume", { timeLimit: `${Math.ceil(hours.valueAsNumber * 3600)}s` });
    });
}

async function resize(job, send) {
  const { minWorkers, maxWorkers, resizeMode } = job.spec;
  const limit = await call("HistoryService/GetSizeLimit", { name: job.name });
  const theLimit = `It can have up to ${limit.maxWorkers}, since ${limit.cause}.`;
  const field = (name, value) => h("input", { name, type: "number", min: 1, max: Math.max(limit.maxWorkers, value), value });

  function submit(fields) {
    const [fewest, most] = [fields.fewest.valueAsNumber, fields.most.valueAsNumber];
    if (![fewest, most].every((count) => Number.isInteger(count) && count >= 1)) {
      throw new Error("Give whole numbers of workers, from 1.");
    }
    if (fewest > most) throw new Error(`The fewest workers, ${fewest}, cannot be more than the most, ${most}.`);
    // A range that was submitted for nodes still to come may keep its top.
    const asked = most > maxWorkers ? most : fewest;
    if (asked > limit.maxWorkers) throw new Error(`${asked} is too many workers. ${theLimit}`);
    return send("Resize", { minWorkers: fewest, maxWorkers: most });
  }

  const meanwhile = resizeMode === "RESIZE_MODE_LIVE" ? "It trains on meanwhile." : "It starts again at each new size.";
  ask(`Resize job ${job.id}`,
    [h("label.field", "Fewest workers", field("fewest", minWorkers)),
      h("label.field", "Most workers", field("most", maxWorkers)), h("small", `${theLimit} ${meanwhile}`)],
    h("button.primary", "Resize"), submit);
}

function cancel(job, send) {
  ask(`Cancel job ${job.id}?`, h("p", "It ends for good. To free its devices and go on later, pause it instead."),
    h("button.danger", "Cancel the job"), () => send("Cancel"));
}
