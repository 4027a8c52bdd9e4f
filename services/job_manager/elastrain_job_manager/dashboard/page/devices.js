// Each device's memory: what is granted to whom, what is used, and what is not the cluster's.

import { call } from "./api.js";
import { h } from "./dom.js";
import { percent, size } from "./format.js";
import { card, colourOf, nothing, width } from "./parts.js";

export function devicesCard(nodes, me, refresh) {
  const key = h("small.key",
    h("span", h("i.used"), "used"), h("span", h("i.granted"), "granted"),
    h("span", h("i.foreign"), "outside the cluster"));
  return card("Device memory", key,
    nodes.length ? nodes.map((each) => node(each, me, refresh)) : nothing("No node has joined."));
}

function node(shown, me, refresh) {
  async function onclick() {
    if (!shown.draining && !confirm(`Move jobs off ${shown.id}, and start none there?`)) return;
    const method = shown.draining ? "UndrainNode" : "DrainNode";
    await call(`ClusterService/${method}`, { name: shown.name }).catch((error) => alert(error.message));
    refresh();
  }
  return h("div.node",
    h("div.line",
      h("h3", shown.id),
      !shown.online && h("span.badge.failed", "lost"),
      shown.draining && h("span.badge.paused", shown.bookedCpus ? "draining" : "drained"),
      shown.leased && h("span.badge", "leased"),
      h("small", `${shown.bookedCpus} of ${shown.cpus} CPUs booked`),
      me.admin && h("button.plain.end", { onclick }, shown.draining ? "Undrain" : "Drain")),
    shown.online && h("div.devices", shown.devices.map(device)));
}

function device(shown) {
  const { sample = {}, grants } = shown;
  const total = Number(shown.memoryBytes ?? 0);
  const foreign = Number(sample.foreignBytes ?? 0);
  const used = sample.usedBytes === undefined ? null : Number(sample.usedBytes) + foreign;
  const granted = (grant) => (grant.shared ? Number(grant.memoryBytes) : total - foreign);
  const segment = (grant) =>
    h("i.granted", {
      title: `Job ${grant.jobId}: ${grant.usedBytes ? size(grant.usedBytes) : "some"} of ${size(granted(grant))}`,
      style: { width: width(total ? granted(grant) / total : 1 / grants.length), "--colour": colourOf(grant.user) },
    }, h("i", { style: { width: width((grant.usedBytes ?? 0) / granted(grant)) } }));
  const holder = (grant) =>
    h("a.user", { href: `#/jobs/${grant.jobId}`, style: { "--colour": colourOf(grant.user) } },
      `${grant.user} · job ${grant.jobId}`, grant.idle && h("span.badge.paused", "idle"));
  const memory = !total ? "memory unknown" : used === null ? size(total) : `${size(used)} of ${size(total)}`;

  return h("div.device", { role: "group", "aria-label": shown.id },
    h("div.line", h("strong", shown.id.split("/").pop()), h("small.type", { title: shown.type }, shown.type),
      h("small.end", memory)),
    h("div.meter.tall", grants.map(segment),
      foreign > 0 && h("i.foreign", { title: size(foreign), style: { width: width(foreign / total) } })),
    h("div.line",
      shown.lost ? h("span.badge.failed", "lost") : grants.length ? grants.map(holder) : h("small", "free"),
      sample.utilization !== undefined && h("small.end", `${percent(sample.utilization)} busy`)));
}
