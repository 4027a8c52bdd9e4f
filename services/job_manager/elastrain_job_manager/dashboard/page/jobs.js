// The list of jobs, a page at a time. Its filters and its page are in the address, for links and for Back.

import { call, now } from "./api.js";
import { createRef, h, show } from "./dom.js";
import { moment, number, span, word } from "./format.js";
import { newNotebookButton } from "./notebook.js";
import {
  card, jobLink, keepInAddress, nothing, options, progress, stateBadge, sweepLink, table, tagLinks, userLink,
} from "./parts.js";
import { poll } from "./polling.js";

const PAGE_SIZE = 50;
const STATES = ["queued", "running", "paused", "succeeded", "failed", "cancelled"];
const AGES = [["", "Any time"], ["1", "Last day"], ["7", "Last week"], ["30", "Last 30 days"]];

export function jobsView({ root, signal, users, me }, filters) {
  const [results, userMenu, comparing] = [createRef(), createRef(), createRef()];
  const chosen = new Set();

  function change(changes) {
    keepInAddress(filters, changes);
    refresh();
  }

  function chooser(job) {
    function onchange({ target }) {
      chosen[target.checked ? "add" : "delete"](job.id);
      show(comparing.current, chosen.size > 1 && h("a", { href: `#/compare?jobs=${[...chosen]}` }, `Compare ${chosen.size} jobs`));
    }
    return (me.admin || me.id === job.user) && h("input", {
      type: "checkbox", "aria-label": `Compare job ${job.id}`, key: job.id, checked: chosen.has(job.id), onchange,
    });
  }

  const turnTo = (tokens) => change({ pages: tokens.join("-") });

  function menu(name, content, ref) {
    const onchange = (event) => change({ [name]: event.target.value, pages: "" });
    return h("select", { "aria-label": name, onchange, ref }, content);
  }

  function choices(name, values) {
    const known = [...new Set([...values, filters.get(name)])].filter(Boolean);
    return options([["", `Any ${name}`], ...known.map((value) => [value, value])], filters.get(name));
  }

  document.title = "Jobs · Elastrain";
  show(root, card("Jobs",
    h("div.filters",
      h("input", {
        type: "search", placeholder: "Name or id", "aria-label": "Name or id", value: filters.get("query"),
        maxlength: 500, oninput: (event) => change({ query: event.target.value, pages: "" }),
      }),
      h("input", {
        type: "search", placeholder: "Tag", "aria-label": "Tag", value: filters.get("tag"), size: 10,
        maxlength: 63, oninput: (event) => change({ tag: event.target.value.trim(), pages: "" }),
      }),
      menu("state", choices("state", STATES)),
      menu("user", null, userMenu),
      h("select", { "aria-label": "Submitted", onchange: (event) => change({ days: event.target.value, pages: "" }) },
        options(AGES, filters.get("days"))),
      newNotebookButton()),
    h("span", { ref: comparing }),
    h("div", { ref: results })));

  const refresh = poll(signal, async () => {
    show(userMenu.current, choices("user", users()));
    const [state, tokens] = [filters.get("state"), filters.get("pages")?.match(/\d{1,18}/g) ?? []];
    const days = Number(AGES.find(([value]) => value === filters.get("days"))?.[0]);
    const { jobs, nextPageToken } = await call("HistoryService/SearchJobs", {
      pageSize: PAGE_SIZE,
      pageToken: tokens.at(-1),
      query: filters.get("query"),
      user: filters.get("user"),
      tag: filters.get("tag"),
      sinceTime: days ? new Date(now() - days * 86_400_000).toISOString() : null,
      state: STATES.includes(state) ? `STATE_${state.toUpperCase()}` : null,
    });
    const empty = filters.size ? "No job matches." : "No job has been submitted yet.";
    show(results.current,
      jobs.length ? table(jobs, [...COLUMNS, ["Compare", chooser, "wide"]]) : nothing(empty),
      (tokens.length > 0 || nextPageToken) && h("div.line.pages",
        h("button", { disabled: !tokens.length, onclick: () => turnTo(tokens.slice(0, -1)) }, "Newer"),
        h("small", `Page ${tokens.length + 1}`),
        h("button", { disabled: !nextPageToken, onclick: () => turnTo([...tokens, nextPageToken]) }, "Older")));
  });
}

function time(job) {
  if (job.queueTime) return h("span.quiet", `has waited ${span(job.queueTime)}`);
  return job.startTime && span(job.startTime, job.endTime);
}

const COLUMNS = [
  ["Job", (job) => [jobLink(job), " ", sweepLink(job), " ", tagLinks(job)], "name"],
  ["User", (job) => userLink(job.user)],
  ["State", stateBadge],
  ["Submitted", (job) => moment(job.createTime), "wide"],
  ["Duration", time, "wide"],
  ["Loss", (job) => "loss" in job.metrics && number(job.metrics.loss), "wide"],
  ["Status", (job) => (word(job.state) === "running" && progress(job)) || h("span.quiet", job.reason), "wide.text"],
];
