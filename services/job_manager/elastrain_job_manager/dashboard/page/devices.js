// Each device's memory: what is granted to whom, what is used, and what is not the cluster's.

import { actionButton, ask } from "./actions.js";
import { call } from "./api.js";
import { h } from "./dom.js";
import { percent, size } from "./format.js";
import { card, colourOf, nothing, width } from "./parts.js";

/** Null for a node that takes jobs. */
export function nodeState({ online, draining, bookedCpus, frozenJobIds }) {
  if (!online) return "lost";
  return draining ? (bookedCpus || frozenJobIds?.length ? "draining" : "drained") : null;
}

export function devicesCard(nodes, me, refresh) {
  const key = h("small.key",
    h("span", h("i.used"), "used"), h("span", h("i.granted"), "granted"),
    h("span", h("i.foreign"), "outside the cluster"));
  return card("Device memory", key,
    nodes.length ? nodes.map((each) => node(each, me, refresh)) : nothing("No node has joined."));
}

function node(shown, me, refresh) {
  const send = (verb, fields) => call(`ClusterService/${verb}Node`, { name: shown.name, ...fields }).then(refresh);
  const drain = () => ask(`Drain ${shown.id}?`,
    [h("p", "No job starts there, and those that can move without losing work leave it."),
      h("label.field", "Reason, which everyone can see", h("input", { name: "reason", maxlength: 200 }))],
    h("button.primary", "Drain the node"), ({ reason }) => send("Drain", { reason: reason.value }));
  const remove = () => ask(`Remove ${shown.id}?`, h("p", "Its hours stay in the usage, and it can join again."),
    h("button.danger", "Remove the node"), () => send("Remove"));
  const toggle = () => (shown.draining ? send("Undrain") : drain());
  return h("div.node", { key: shown.id },
    h("div.line",
      h("h3", shown.id),
      h("div.line",
        nodeState(shown) && h(shown.online ? "span.badge.paused" : "span.badge.failed", nodeState(shown)),
        shown.drainReason && h("bdi.quiet", shown.drainReason),
        shown.leased && h("span.badge", "leased"),
        h("small", `${shown.bookedCpus} of ${shown.cpus} CPUs booked`)),
      me.admin && actionButton(shown.id, shown.draining ? "Undrain" : "Drain", toggle, ".plain.end"),
      me.admin && !shown.online && actionButton(`remove ${shown.id}`, "Remove", remove, ".plain")),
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
