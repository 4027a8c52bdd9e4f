// One job's page.

import { call } from "./api.js";
import { controls } from "./controls.js";
import { curveCards } from "./curves.js";
import { element, h, show } from "./dom.js";
import { errorCard } from "./error.js";
import { countOf, duration, moment, percent, range, size, span, whole, word } from "./format.js";
import { wayInCard } from "./notebook.js";
import {
  card, expectedStart, facts, hasEnded, idLink, nothing, queuePlace, stateBadge, sweepLink, table, tagLinks, tile, userLink,
  workerCounts,
} from "./parts.js";
import { poll } from "./polling.js";
import { provenanceCard } from "./provenance.js";
import { runCards } from "./runs.js";
import { stacksCard } from "./stacks.js";

const SHOWN_EVENTS = 200;
const ENDED_MS = 5000; // an ended job can still be cleaned or resumed

export function jobView({ root, signal, me }, id) {
  const name = `jobs/${id}`;
  const [summary, side, details] = Array.from({ length: 3 }, () => element("div.stack"));
  const [wayIn, failure, chooser, log, stacks, outputs, eventList] = Array.from({ length: 7 }, () => element("div"));
  const [curves, columns] = [element("div.curves"), element("div.columns.even")];
  const [showError, showRuns] = [errorCard(failure), runCards({ chooser, log, outputs }, signal)];
  const [showWayIn, showStacks] = [wayInCard(wayIn), stacksCard(stacks)];
  root.append(summary, wayIn, failure, curves, chooser, log, stacks, columns);
  columns.append(side, details);
  side.append(outputs, eventList);
  let events = [];
  let curvesAt = null;

  const refresh = poll(signal, async () => {
    const job = await call("JobService/GetJob", { name }).catch((error) => {
      if (error.code !== "NOT_FOUND") throw error;
      show(summary, card("Not found", null, nothing(error.message)));
    });
    if (!job || signal.aborted) return ENDED_MS;
    const isOwner = me.admin || me.id === job.user;
    document.title = `${id} ${job.spec.displayName} · Elastrain`;
    show(summary, heading(job, isOwner && controls(job, refresh)), notices(job), tiles(job),
      !isOwner && h("p.card.nothing", `Its metrics, log and outputs are for ${job.user} and admins.`));
    showError(job.errorOutput);
    show(details, workersCard(job), settingsCard(job), isOwner && provenanceCard(job, me, refresh));

    if (isOwner) {
      showRuns(job);
      showStacks(job);
      await showWayIn(job, hasEnded(job));
      const progressMark = JSON.stringify([job.step, job.etag, Object.entries(job.metrics).sort()]);
      if (curvesAt !== progressMark) {
        show(curves, curveCards(job, await call("HistoryService/GetCurves", { name })));
        curvesAt = progressMark;
      }
    }
    const request = { parent: name, afterId: events.at(-1)?.id, newest: true, pageSize: SHOWN_EVENTS };
    events = [...events, ...(await call("JobService/ListEvents", request)).events].slice(-SHOWN_EVENTS);
    show(eventList, eventsCard(events));
    return hasEnded(job) ? ENDED_MS : undefined;
  });
}

function heading(job, buttons) {
  return h("header.heading",
    h("div",
      h("h1", h("span.quiet", `#${job.id} `), h("bdi", job.spec.displayName)),
      h("div.line", stateBadge(job), userLink(job.user),
        sweepLink(job), tagLinks(job),
        job.idleTime && h("span.badge.paused", `idle for ${span(job.idleTime)}`),
        !job.held && h("span.quiet", job.reason))),
    buttons);
}

/** What its owner should not miss. */
function notices(job) {
  const { inexactSinceStep, checkpointError, silentNodes } = job;
  return [
    job.held && `The cluster holds it paused. ${job.reason}`,
    job.pauseRequested && "It is saving a checkpoint, and pauses after that.",
    checkpointError && `Its latest checkpoint could not be saved: ${checkpointError}`,
    inexactSinceStep !== undefined &&
      `From step ${whole(inexactSinceStep)} on, it may differ from a run that never stopped: it resumed inexactly.`,
    silentNodes.length > 0 && `A copy may still run on ${silentNodes.join(", ")}, until the cluster hears from there.`,
  ].filter(Boolean).map((text) => h("p.card.notice", { role: "status" }, text));
}

function tiles(job) {
  const { spec, input, stepSeconds } = job;
  const longestPause = Math.max(...job.resizes.map((resize) => parseFloat(resize.pause)));
  const dataWorkers = job.dataWorkers.length > 0 && `with ${countOf(job.dataWorkers.length, "data worker")}`;
  const [workers, standby] = workerCounts(job);
  const asked = `asked for ${range(spec.minWorkers, spec.maxWorkers)}`;
  const inQueue = job.queueTime && [
    tile("Place in the queue", queuePlace(job) || "–", expectedStart(job)),
    tile("Has waited", span(job.queueTime), `since ${moment(job.queueTime)}`),
  ];
  if (inQueue && !job.startTime) return h("div.tiles", inQueue, tile("Workers", workers, standby || asked));
  return h("div.tiles",
    inQueue,
    tile("Step", whole(job.step), job.lastStep > 0 && `of ${whole(job.lastStep)}`),
    tile("Workers", workers, standby || asked),
    tile("Speed", stepSeconds ? duration(stepSeconds) : "–", stepSeconds > 0 && "a step"),
    tile("Input wait", input ? percent(input.waitFraction) : "–", dataWorkers),
    tile("Resizes", job.resizes.length, job.resizes.length > 0 && `longest pause ${duration(longestPause)}`),
    tile(hasEnded(job) ? "Took" : "Since its start", job.startTime ? span(job.startTime, job.endTime) : "–",
      job.expectedEndTime && `ends in ${span(null, job.expectedEndTime)}`));
}

function workersCard(job) {
  const workers = [...job.workers, ...job.frozenWorkers, ...job.dataWorkers.map((worker) => ({ ...worker, rank: "data" }))];
  return workers.length > 0 && card("Workers", null, table(workers, [
    ["Rank", (worker) => worker.rank],
    ["Where", (worker) => worker.deviceIds.join(", ") || worker.node, "text"],
    ["State", (worker) => word(worker.state)],
    ["Grant", (worker) => (worker.shared ? size(worker.grantBytes) : worker.deviceIds.length > 0 && "whole"), "wide"],
    ["Process", (worker) => worker.pid || "", "wide"],
  ]));
}

function settingsCard(job) {
  const { spec } = job;
  const quoted = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
  const code = (text) => text && h("code", text);
  const pairs = (values) => code(Object.entries(values).map((pair) => pair.join("=")).sort().join("\n"));
  return card("Details", null, facts({
    Command: code(spec.shellCommand || spec.argv.map(quoted).join(" ")),
    Parameters: pairs(spec.parameters),
    Environment: pairs(spec.env),
    Secrets: Object.keys(spec.secrets).sort().join(", "),
    "Logical workers": spec.logicalWorkers,
    Resize: spec.resizeMode.split("_").pop().toLowerCase(),
    Priority: word(spec.priority),
    "GPU memory": spec.autoGpuMemory ? "auto" : spec.gpuMemoryBytes > 0 && size(spec.gpuMemoryBytes),
    "Peak memory": job.memoryUse?.peakBytes > 0 && size(job.memoryUse.peakBytes),
    "GPU types": spec.gpuTypes.join(", "),
    "Data workers": spec.maxDataWorkers > 0 && range(spec.minDataWorkers, spec.maxDataWorkers),
    Input: job.input?.cut,
    "Time limit": spec.timeLimit && duration(parseFloat(spec.timeLimit)),
    After: spec.after.length > 0 && spec.after.map(idLink),
    Seed: spec.seed,
    Submitted: moment(job.createTime),
    "Exit code": job.exitCode,
    "Weights' SHA-256": code(job.weightsSha256),
  }));
}

function eventsCard(events) {
  return card("Events", h("small", events.length === SHOWN_EVENTS ? `the newest ${SHOWN_EVENTS}` : "newest first"),
    h("dl.events", events.toReversed().map((event) => [h("dt", moment(event.createTime)), h("dd", event.message)])));
}
