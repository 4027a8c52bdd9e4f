// The list of jobs, a page at a time. Its filters are in the address, so that it can be linked to.

import { call } from "./api.js";
import { h, show } from "./dom.js";
import { moment, number, span, word } from "./format.js";
import { card, jobLink, jobsAddress, nothing, progress, stateBadge, sweepLink, table, userLink } from "./parts.js";
import { poll } from "./polling.js";

const PAGE_SIZE = 50;
const STATES = ["queued", "running", "paused", "succeeded", "failed", "cancelled"];
const SWEEP_METRICS = 6;

export function jobsView({ root, signal, users }, filters) {
  const results = h("div");
  let pageTokens = [];

  function turnTo(tokens) {
    pageTokens = tokens;
    refresh();
  }

  function filterBy(name, value) {
    if (value) filters.set(name, value);
    else filters.delete(name);
    history.replaceState(null, "", jobsAddress(filters));
    turnTo([]);
  }

  function menu(name, everything, values) {
    const options = [...new Set([...values, filters.get(name)])].filter(Boolean);
    return h("select", { "aria-label": name, onchange: (event) => filterBy(name, event.target.value) },
      h("option", { value: "" }, everything),
      options.map((value) => h("option", { value, selected: filters.get(name) === value }, value)));
  }

  const sweepId = filters.get("sweep") ?? "";
  const title = sweepId || "Jobs";
  document.title = `${title} · Elastrain`;
  root.append(card(title,
    h("div.filters",
      h("input", {
        type: "search", placeholder: "Name or id", "aria-label": "Name or id", value: filters.get("query"),
        oninput: (event) => filterBy("query", event.target.value),
      }),
      menu("state", "Any state", STATES),
      menu("user", "Any user", users)),
    results));

  const refresh = poll(signal, async () => {
    const [state, tokens] = [filters.get("state"), pageTokens];
    const { jobs, nextPageToken } = await call("HistoryService/SearchJobs", {
      pageSize: PAGE_SIZE,
      pageToken: tokens.at(-1),
      query: filters.get("query"),
      user: filters.get("user"),
      state: STATES.includes(state) ? `STATE_${state.toUpperCase()}` : null,
      sweepId,
    });
    const empty = filters.size ? "No job matches." : "No job has been submitted yet.";
    show(results,
      jobs.length ? table(jobs, sweepId ? sweepColumns(jobs) : COLUMNS) : nothing(empty),
      (tokens.length > 0 || nextPageToken) && h("div.line.pages",
        h("button", { disabled: !tokens.length, onclick: () => turnTo(tokens.slice(0, -1)) }, "Newer"),
        h("small", `Page ${tokens.length + 1}`),
        h("button", { disabled: !nextPageToken, onclick: () => turnTo([...tokens, nextPageToken]) }, "Older")));
  });
}

const COLUMNS = [
  ["Job", (job) => [jobLink(job), sweepLink(job)], "name"],
  ["User", (job) => userLink(job.user)],
  ["State", stateBadge],
  ["Submitted", (job) => moment(job.createTime), "wide"],
  ["Duration", (job) => job.startTime && span(job.startTime, job.endTime), "wide"],
  ["Loss", (job) => "loss" in job.metrics && number(job.metrics.loss), "wide"],
  ["Status", (job) => (word(job.state) === "running" && progress(job)) || h("span.quiet", job.reason), "wide.text"],
];

/** A sweep's jobs side by side: what tells them apart, and how they did. */
function sweepColumns(jobs) {
  const names = (of) => [...new Set(jobs.flatMap((job) => Object.keys(of(job))))].sort();
  const metric = (name) => (job) => Object.hasOwn(job.metrics, name) && number(job.metrics[name]);
  const parameter = (name) => (job) => Object.hasOwn(job.spec.parameters, name) && job.spec.parameters[name];
  return [
    ["Job", jobLink, "name"],
    ["State", stateBadge],
    ...names((job) => job.spec.parameters).map((name) => [name, parameter(name)]),
    ...names((job) => job.metrics).slice(0, SWEEP_METRICS).map((name) => [name, metric(name)]),
  ];
}
