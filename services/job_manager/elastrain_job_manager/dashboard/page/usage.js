// Who has held how many GPU-hours, and how many of those were idle.

import { call, now } from "./api.js";
import { saveCsv } from "./csv.js";
import { h, show } from "./dom.js";
import { percent, whole } from "./format.js";
import { card, jobLink, jobsAddress, keepInAddress, menu, nothing, table, userLink } from "./parts.js";
import { poll } from "./polling.js";

const REFRESH_MS = 30_000;
const SHOWN_ROWS = 200;
const SPANS = [["1", "Last day"], ["7", "Last week"], ["", "Last 30 days"], ["365", "Last year"]];
const SPLITS = new Map([
  ["", ["user", (row) => userLink(row.user)]],
  ["SPLIT_JOB", ["job", (row) => jobLink({ id: row.group, spec: row })]],
  ["SPLIT_TAG", ["tag", ({ group: tag }) => (tag ? h("a", { href: jobsAddress({ tag }) }, tag) : "no tag")]],
  ["SPLIT_NODE", ["node", (row) => row.group]],
  ["SPLIT_GPU_TYPE", ["GPU type", (row) => row.group || "no device"]],
]);

export function usageCard(root, signal, filters) {
  function change(changes) {
    keepInAddress(filters, changes);
    refresh();
  }

  const refresh = poll(signal, async () => {
    const split = SPLITS.has(filters.get("by")) ? filters.get("by") : "";
    const days = SPANS.find(([value]) => value === filters.get("days"))?.[0] ?? "";
    const boundaries = [now() - (Number(days) || 30) * 86_400_000, now() + 60_000].map((time) => new Date(time).toISOString());
    const { rows } = await call("HistoryService/GetUsage", { boundaries, split: split || null });
    rows.sort((one, other) => other.deviceSeconds - one.deviceSeconds);
    const [noun, label] = SPLITS.get(split);
    const save = () => saveCsv("usage.csv", [noun, "gpu_hours", "idle_gpu_hours", "data_worker_hours", "jobs"],
      rows.map((row) => [
        split ? row.group : row.user,
        ...[row.deviceSeconds, row.idleDeviceSeconds, row.dataWorkerSeconds].map((seconds) => seconds / 3600),
        row.jobCount,
      ]));
    show(root, card("Usage",
      h("div.filters",
        menu("Split", [...SPLITS].map(([value, [name]]) => [value, `By ${name}`]), split, (by) => change({ by })),
        menu("Span", SPANS, days, (value) => change({ days: value })),
        h("button", { onclick: save }, "Save as CSV")),
      !rows.length ? nothing("Nothing was held.") : table(rows.slice(0, SHOWN_ROWS), [
        [noun[0].toUpperCase() + noun.slice(1), label, "name"],
        ["GPU-hours", (row) => hours(row.deviceSeconds)],
        ["Idle", ({ deviceSeconds: held, idleDeviceSeconds: idle }) => `${hours(idle)} (${percent(idle / held || 0)})`],
        ["Jobs", (row) => whole(row.jobCount), "wide"],
      ]),
      rows.length > SHOWN_ROWS && h("small", `The largest ${SHOWN_ROWS} of ${whole(rows.length)}. The CSV has all.`)));
    return REFRESH_MS;
  });
}

const hours = (seconds) => (seconds > 0 && seconds < 36 ? "<0.01" : (seconds / 3600).toFixed(2));
