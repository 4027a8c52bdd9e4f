// The cluster's page: what runs, what waits and why, and who has how much.

import { call, list } from "./api.js";
import { devicesCard, nodeState } from "./devices.js";
import { element, h, show } from "./dom.js";
import { countOf, duration, range, span, tenths, whole } from "./format.js";
import {
  card, expectedStart, colourOf, jobLink, jobsAddress, nothing, progress, table, tile, userLink, width, workerCounts,
} from "./parts.js";
import { poll } from "./polling.js";
import { timelineCard } from "./timeline.js";

export function clusterView({ root, signal, me }) {
  const [tiles, timeline, rest] = [element("div.tiles"), element("div"), element("div.stack")];
  root.append(tiles, timeline, rest);
  const setDevices = timelineCard(timeline, signal);

  const refresh = poll(signal, async () => {
    const [overview, nodes] = await Promise.all([
      call("HistoryService/GetOverview"),
      list("ClusterService/ListNodes", "nodes"),
    ]);
    const total = (field) => overview.users.reduce((sum, user) => sum + user[field], 0);
    const [running, queued] = [total("runningJobs"), total("queuedJobs")];
    const online = nodes.filter((node) => node.online);
    const devices = online.flatMap((node) => node.devices).filter((device) => !device.lost);
    const unwell = Object.entries(Object.groupBy(nodes.filter(nodeState), nodeState));
    const busyUsers = overview.users.filter((user) => user.runningJobs).length;

    setDevices(nodes.flatMap((node) => (node.online ? node.devices : [])).map((device) => device.id));
    show(tiles,
      tile("Devices in use", `${devices.filter((device) => device.grants.length).length} of ${devices.length}`,
        [...new Set(devices.map((device) => (device.uuid ? device.type : "CPU slots")))].join(", ")),
      tile("Running", whole(running), running > 0 && `for ${countOf(busyUsers, "user")}`),
      tile("Queued", whole(queued), overview.oldestQueueTime && `oldest: ${span(overview.oldestQueueTime)}`),
      tile("Nodes online", `${online.length} of ${nodes.length}`,
        unwell.map(([state, { length }]) => `${length} ${state}`).join(", ")));
    show(rest,
      h("div.columns",
        h("div.stack", runningCard(overview.running, running), queueCard(overview.queue, queued)),
        sharesCard(overview.users, devices.length)),
      devicesCard(nodes, me, refresh));
  });
}

function more(shown, count, state) {
  return count > shown.length && h("a", { href: jobsAddress({ state }) }, `All ${whole(count)}`);
}

function runningCard(jobs, count) {
  function size(job) {
    const [[has, standby], wants] = [workerCounts(job), range(job.spec.minWorkers, job.spec.maxWorkers)];
    return [has, has !== wants && h("span.quiet", standby ? `, ${standby}` : ` of ${wants}`)];
  }
  return card("Running", more(jobs, count, "running"), !jobs.length ? nothing("No job is running.") : table(jobs, [
    ["Job", jobLink, "name"],
    ["User", (job) => userLink(job.user)],
    ["Workers", size, "text"],
    ["Progress", progress, "wide"],
    ["Time a step", (job) => job.stepSeconds > 0 && duration(job.stepSeconds), "wide"],
    ["Ends in", (job) => job.expectedEndTime && span(null, job.expectedEndTime), "wide"],
  ]));
}

function queueCard(jobs, count) {
  const entry = (job) => h("li",
    h("span.place", job.queuePlace || "·"),
    h("div",
      h("div.line", jobLink(job), userLink(job.user), h("small", `has waited ${span(job.queueTime)}`),
        job.expectedStartTime && h("small", expectedStart(job))),
      h("p.quiet", job.reason)));
  return card("Queue", more(jobs, count, "queued"),
    jobs.length ? h("ol.queue", jobs.map(entry)) : nothing("No job is waiting."));
}

function sharesCard(users, devices) {
  const shown = users
    .filter((user) => user.heldDevices || user.runningJobs || user.queuedJobs || user.recentDevices >= 0.05)
    .sort((one, other) => other.heldDevices - one.heldDevices);
  const scale = Math.max(devices, ...shown.map((user) => user.heldDevices));
  const entry = (user) => h("li",
    h("div.line", userLink(user.user),
      h("span.end", `holds ${tenths(user.heldDevices)}`, h("span.quiet", ` · share ${tenths(user.shareDevices)}`))),
    h("div.meter",
      h("i", { style: { width: width(user.heldDevices / scale), "--colour": colourOf(user.user) } }),
      user.shareDevices > 0 && h("b.mark", { style: { left: width(user.shareDevices / scale) } })),
    h("small", `${whole(user.runningJobs)} running · ${whole(user.queuedJobs)} queued`,
      ` · recent average ${tenths(user.recentDevices)}`, user.quota !== undefined && ` · quota ${user.quota}`));
  return card("Shares", h("small", "devices held, against the share by weight"),
    shown.length ? h("ul.shares", shown.map(entry)) : nothing("Nobody has held a device lately."));
}
