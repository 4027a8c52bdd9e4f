// The team's page: usage, the users and what an admin can do about them, and the cluster's events.

import { actionButton, ask } from "./actions.js";
import { call, list } from "./api.js";
import { element, h, show } from "./dom.js";
import { moment, tenths } from "./format.js";
import { card, idLink, table, userLink } from "./parts.js";
import { poll } from "./polling.js";
import { usageCard } from "./usage.js";

const SHOWN_EVENTS = 100;

export function teamView({ root, signal, me }, filters) {
  document.title = "Team · Elastrain";
  const [usage, rest] = [element("div"), element("div.columns.even")];
  root.append(usage, rest);
  usageCard(usage, signal, filters);

  const refresh = poll(signal, async () => {
    const [users, { events }] = await Promise.all([
      list("ClusterService/ListUsers", "users"),
      call("JobService/ListEvents", { newest: true, pageSize: SHOWN_EVENTS }),
    ]);
    show(rest,
      card("Users", null, table(users, [
        ["User", (user) => userLink(user.id), "name"],
        ["Role", (user) => (user.revoked ? "revoked" : user.admin ? "admin" : "user")],
        ["GPU hours", ({ budget }) => budget && `${tenths(budget.usedGpuHours)} of ${budget.gpuHours} a ${budget.period}`, "text"],
        ["", (user) => h("div.line", buttons(user, me, refresh))],
      ])),
      card("Events", h("small", "newest first"), h("dl.events", events.toReversed().map((event) => [
        h("dt", moment(event.createTime)),
        h("dd", event.jobId && idLink(event.jobId), event.message),
      ]))));
  });
}

function buttons({ id, name, admin, revoked }, me, refresh) {
  const cancel = () => ask(`Cancel all jobs of ${id}?`, h("p", "Their jobs and searches end for good."),
    h("button.danger", "Cancel the jobs"), () => call("JobService/CancelUserJobs", { user: id }).then(refresh));
  const label = admin ? "Make a user" : "Make an admin";
  const changeRole = () => ask(`Change the role of ${id}?`, h("p", "An admin manages users and nodes, and sees every job."),
    h("button.primary", label), () =>
      call("ClusterService/UpdateUser", { user: { name, admin: !admin }, updateMask: "admin" }).then(refresh));
  return [
    (me.admin || me.id === id) && actionButton(`cancel ${id}`, "Cancel jobs", cancel, ".plain"),
    me.admin && id !== "admin" && !revoked && actionButton(`role ${id}`, label, changeRole, ".plain"),
  ];
}
