// All of a sweep's jobs, side by side. The job manager ranks them, with the code that `elastrain compare` uses.

import { actionButton, ask } from "./actions.js";
import { call } from "./api.js";
import { h, show } from "./dom.js";
import { countOf, number, whole } from "./format.js";
import { card, hasEnded, keepInAddress, menu, nothing, stateBadge, stateOf, table, userLink } from "./parts.js";
import { poll } from "./polling.js";
import { fetchCurves, trialCharts } from "./trials.js";

const METRIC_COLUMNS = 24;
const ENDED_MS = 10_000;
const DIRECTIONS = [["", "As its name tells"], ["lowest", "Lowest is best"], ["highest", "Highest is best"]];
const byText = new Intl.Collator("en", { numeric: true }).compare;

/** In `filters`, `by` and `best` choose the ranking. `sort` and `reversed` only order its rows. */
export function sweepView({ root, signal, me }, filters) {
  const id = filters.get("sweep");
  document.title = `${id} · Elastrain`;
  let [ranking, curves] = [null, {}];
  const isOwner = () => me.admin || me.id === ranking.jobs[0].user;
  const isOver = () => ranking.jobs.every(hasEnded) && (ranking.search?.closed ?? true);

  function cancel() {
    const noun = ranking.search ? "search" : "sweep";
    ask(`Cancel ${id}?`, h("p", `Its unfinished jobs end for good${ranking.search ? ", and it makes no more" : ""}.`),
      h("button.danger", `Cancel the ${noun}`), () => call("JobService/CancelSweep", { name: `sweeps/${id}` }).then(refresh));
  }

  function rankBy(changes) {
    keepInAddress(filters, { ...changes, sort: "", reversed: "" });
    refresh();
  }

  function sortBy(sort) {
    const isAgain = sort === (filters.get("sort") ?? "");
    keepInAddress(filters, { sort, reversed: isAgain && !filters.has("reversed") && "yes" });
    draw();
  }

  function draw() {
    const { jobs, by, metrics, bestJobId, highestFirst } = ranking;
    const [sort, isReversed] = [filters.get("sort") ?? "", filters.has("reversed")];
    const order = (key, falls = false) => key === sort && (falls === isReversed ? "ascending" : "descending");
    const heading = (label, onclick) => h("button.sorts", { onclick, title: label }, label);
    const sorted = (key, label, of, classes) => [heading(label, () => sortBy(key)), of, classes, order(key)];
    const metric = (name) => [
      heading(name, () => (name === by ? sortBy("") : rankBy({ by: name, best: "" }))),
      (job) => (Object.hasOwn(job.metrics, name) ? number(job.metrics[name]) : "–"),
      name === by ? "ranked" : "",
      name === by && order("", highestFirst),
    ];
    const link = (job) => [
      h("a.job", { href: `#/jobs/${job.id}`, key: job.id }, `#${job.id}`), " ",
      job.id === bestJobId && h("span.badge.succeeded", "best"),
    ];
    const parameters = [...new Set(jobs.flatMap((job) => Object.keys(job.spec.parameters)))].sort();

    show(root, card(id,
      h("div.filters", by && [
        menu("Rank by", metrics.map((name) => [name, `By ${name}`]), by, (name) => rankBy({ by: name, best: "" })),
        menu("Direction", DIRECTIONS, filters.get("best"), (best) => rankBy({ best })),
      ]),
      h("div.line", h("bdi", jobs[0].spec.displayName), userLink(jobs[0].user), h("span.quiet", census(jobs)),
        isOwner() && !isOver() && actionButton(id, "Cancel all", cancel, ".danger.end")),
      ranking.search && h("p.quiet", progressOf(ranking.search)),
      h("p.summary", ranking.summary),
      h("div.ranking", table(inOrder(ranking, sort, isReversed), [
        sorted("job", "Job", link),
        ...metrics.slice(0, 1).map(metric), // before the parameters, so that a phone shows it
        ...parameters.map((name) => sorted(`=${name}`, name, (job) => parameter(job, name), "parameter")),
        sorted("state", "State", (job) => h("span", { title: job.reason }, stateBadge(job))),
        ...metrics.slice(1, METRIC_COLUMNS).map(metric),
      ]))), trialCharts(ranking, curves));
  }

  const refresh = poll(signal, async () => {
    const highestFirst = { highest: true, lowest: false }[filters.get("best")];
    try {
      ranking = await call("HistoryService/RankSweep", { name: `sweeps/${id}`, by: filters.get("by"), highestFirst });
    } catch (error) {
      if (!["NOT_FOUND", "INVALID_ARGUMENT"].includes(error.code)) throw error;
      const retry = h("button", { onclick: () => rankBy({ by: "", best: "" }) }, "Rank by the default");
      return show(root, card(id, filters.has("by") && retry, nothing(error.message)));
    }
    curves = isOwner() ? await fetchCurves(ranking) : {};
    draw();
    return isOver() ? ENDED_MS : undefined;
  });
}

const parameter = (job, name) => (Object.hasOwn(job.spec.parameters, name) ? job.spec.parameters[name] : "");

function progressOf({ trials, madeTrials, atOnce, reason }) {
  return `The search has made ${whole(madeTrials)} of ${countOf(trials, "trial")}, ${whole(atOnce)} at once. ${reason}`;
}

function census(jobs) {
  const states = Object.entries(Object.groupBy(jobs, stateOf));
  return `${countOf(jobs.length, "job")}: ${states.map(([state, { length }]) => `${length} ${state}`).join(", ")}`;
}

/** Equal rows stay in the ranking's order. */
function inOrder({ jobs, by }, sort, isReversed) {
  if (!sort) {
    const valued = jobs.filter((job) => Number.isFinite(job.metrics[by]));
    return isReversed ? [...valued.toReversed(), ...jobs.slice(valued.length)] : jobs;
  }
  const text = (job) => (sort === "job" ? job.id : sort === "state" ? job.state : parameter(job, sort.slice(1)));
  // As numbers if all are, since 1e-3 comes before 0.01.
  const compare = jobs.every((job) => Number.isFinite(Number(text(job)))) ? (one, other) => one - other : byText;
  return jobs.toSorted((one, other) => (isReversed ? -1 : 1) * compare(text(one), text(other)));
}
