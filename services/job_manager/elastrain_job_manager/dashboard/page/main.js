// Signs in, and shows the view that the address names.

import { call, forgetToken, list, token } from "./api.js";
import { clusterView } from "./cluster.js";
import { h, show } from "./dom.js";
import { jobView } from "./job.js";
import { jobsView } from "./jobs.js";
import { loginView } from "./login.js";
import { colourOf } from "./parts.js";
import { poll } from "./polling.js";

const THEME_KEY = "elastrain-theme";

let leaving = new AbortController();
let session = null;

function navigate(complaint = "") {
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  // Each view gets a root of its own, so that a late reply to the last view changes nothing in sight.
  const root = h("div.stack");
  document.querySelector("main").replaceChildren(root);
  document.title = "Elastrain";
  const [, path, query] = location.hash.match(/^([^?]*)\??(.*)$/s);
  showBar(path.startsWith("#/jobs"));

  if (!token()) return loginView(root, complaint, () => navigate());
  if (!session) return poll(signal, startSession);
  const context = { ...session, root, signal };
  const jobId = path.match(/^#\/jobs\/(\d+)$/)?.[1];
  if (jobId) return jobView(context, jobId);
  return path === "#/jobs" ? jobsView(context, new URLSearchParams(query)) : clusterView(context);
}

async function startSession() {
  const [cluster, users] = await Promise.all([
    call("ClusterService/GetCluster"),
    list("ClusterService/ListUsers", "users"),
  ]);
  // By name, so that everyone sees the same colours. Those who seldom run jobs get the ones left over.
  const seldom = (user) => user.revoked || user.id === "admin";
  for (const user of users.toSorted((one, other) => seldom(one) - seldom(other))) colourOf(user.id);
  session = { me: cluster.user, users: users.map((user) => user.id) };
  navigate();
}

function signOut(complaint) {
  forgetToken();
  session = null;
  navigate(complaint);
}

function showBar(isOnJobs) {
  const tab = (label, href, isCurrent) => h("a", { href, "aria-current": isCurrent && "page" }, label);
  show(document.getElementById("bar"),
    h("a.brand", { href: "#/", "aria-label": "Elastrain" },
      h("img", { src: "icon.svg", alt: "" }), h("span.wide", "Elastrain")),
    h("nav", session && [tab("Cluster", "#/", !isOnJobs), tab("Jobs", "#/jobs", isOnJobs)]),
    session && h("span.quiet.wide", session.me.id),
    h("button.plain", { onclick: switchTheme, title: "Light or dark", "aria-label": "Light or dark" }, h("i.theme")),
    session && h("button.plain", { onclick: () => signOut() }, "Sign out"));
}

/** Switching back to the system's theme follows the system again. */
function switchTheme() {
  if (localStorage.getItem(THEME_KEY)) localStorage.removeItem(THEME_KEY);
  else localStorage.setItem(THEME_KEY, matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark");
  applyTheme();
}

function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem(THEME_KEY) ?? "";
}

addEventListener("hashchange", () => {
  navigate();
  scrollTo(0, 0);
});
addEventListener("refused", (event) => (session || token()) && signOut(event.detail));
applyTheme();
navigate();
