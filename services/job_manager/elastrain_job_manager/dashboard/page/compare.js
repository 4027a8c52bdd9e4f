// Any jobs side by side: their metrics, their curves, and what differs between them.

import { call } from "./api.js";
import { h, show } from "./dom.js";
import { countOf, number } from "./format.js";
import { card, hasEnded, jobLink, keepInAddress, menu, nothing, stateBadge, table } from "./parts.js";
import { poll } from "./polling.js";
import { curvesCard, fetchCurves } from "./trials.js";

const METRIC_COLUMNS = 12;
const ENDED_MS = 10_000;

export function compareView({ root, signal }, filters) {
  document.title = "Compare · Elastrain";
  const jobIds = filters.get("jobs")?.match(/\d{1,18}/g) ?? [];

  function rankBy(by) {
    keepInAddress(filters, { by });
    refresh();
  }

  const refresh = poll(signal, async () => {
    const comparison = await call("HistoryService/CompareJobs", { jobIds, by: filters.get("by") }).catch((error) => {
      if (!["NOT_FOUND", "INVALID_ARGUMENT", "PERMISSION_DENIED"].includes(error.code)) throw error;
      show(root, card("Compare", null, nothing(error.message)));
    });
    if (!comparison) return ENDED_MS;
    const { ranking, differences, leftOut } = comparison;
    const { jobs, by, metrics } = ranking;
    const cell = (values, name, format) => (Object.hasOwn(values, name) ? format(values[name]) : "–");
    const curves = await fetchCurves(ranking);
    show(root,
      card("Compare", by && menu("Rank by", metrics.map((name) => [name, `By ${name}`]), by, rankBy),
        h("p.summary", ranking.summary),
        table(jobs, [
          ["Job", jobLink, "name"],
          ...metrics.slice(0, METRIC_COLUMNS).map((name) => [name, (job) => cell(job.metrics, name, number)]),
          ["State", stateBadge],
        ])),
      card("What differs", leftOut > 0 && h("small", `${countOf(leftOut, "more difference")} left out`),
        !differences.length ? nothing("Their flags, settings, inputs, code, libraries and devices are the same.")
          : table(differences, [
            ["", ({ kind, name }) => [h("span.quiet", `${kind} `), h("bdi", name)], "text"],
            ...jobs.map(({ id }) => [`#${id}`, ({ values }) => cell(values, id, (text) => h("code", text)), "text"]),
          ])),
      curvesCard(ranking, curves));
    return jobs.every(hasEnded) ? ENDED_MS : undefined;
  });
}
