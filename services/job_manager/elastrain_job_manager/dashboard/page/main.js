// Signs in, and shows the view that the address names.

import { call, forgetToken, list, token } from "./api.js";
import { clusterView } from "./cluster.js";
import { compareView } from "./compare.js";
import { element, h, show } from "./dom.js";
import { jobView } from "./job.js";
import { jobsView } from "./jobs.js";
import { loginView } from "./login.js";
import { colourOf } from "./parts.js";
import { poll } from "./polling.js";
import { sweepView } from "./sweep.js";
import { teamView } from "./team.js";

const THEME_KEY = "elastrain-theme";
const SESSION_CHECK_MS = 5000;

let leaving = new AbortController();
let session = null;

function navigate(complaint = "") {
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  // Each view gets a root of its own, so that a late reply to the last view changes nothing in sight.
  const root = element("div.stack");
  document.querySelector("main").replaceChildren(root);
  if (session && session.token !== token()) session = null;
  document.title = "Elastrain";
  const [, path, query] = location.hash.match(/^([^?]*)\??(.*)$/s);
  showBar(path === "#/team" ? path : /^#\/(jobs|compare)/.test(path) ? "#/jobs" : "#/");

  if (!token()) return loginView(root, complaint, () => navigate());
  poll(signal, checkSession);
  if (!session) return undefined;
  restoreScrolling(root);
  const context = { me: session.me, users: () => session?.users ?? [], root, signal };
  const filters = new URLSearchParams(query);
  const jobId = path.match(/^#\/jobs\/(\d+)$/)?.[1];
  if (jobId) return jobView(context, jobId);
  if (path === "#/compare") return compareView(context, filters);
  if (path === "#/team") return teamView(context, filters);
  if (path !== "#/jobs") return clusterView(context);
  return filters.get("sweep") ? sweepView(context, filters) : jobsView(context, filters);
}

/** Every view runs this, so even one with nothing to refresh notices an outage, a revocation or a new user. */
async function checkSession() {
  const bearer = token();
  const [cluster, users] = await Promise.all([
    call("ClusterService/GetCluster"),
    list("ClusterService/ListUsers", "users"),
  ]);
  // By name, so that everyone sees the same colours. Those who seldom run jobs get the ones left over.
  const seldom = (user) => user.revoked || user.id === "admin";
  for (const user of users.toSorted((one, other) => seldom(one) - seldom(other))) colourOf(user.id);
  if (bearer !== token()) return SESSION_CHECK_MS;
  const isSame = session?.token === bearer && session.me.admin === cluster.user.admin;
  session = { token: bearer, me: cluster.user, users: users.map((user) => user.id) };
  if (!isSame) navigate();
  return SESSION_CHECK_MS;
}

/** Back returns to where the user left. A view is empty at first, so it is given the height that it had. */
function restoreScrolling(root) {
  const { top = 0, height = 0 } = history.state ?? {};
  root.style.minHeight = `${top && height}px`;
  scrollTo(0, top);
}

function noteScrolling({ target }) {
  const height = document.querySelector("main > div").offsetHeight;
  if (target.closest("a")) history.replaceState({ top: scrollY, height }, "");
}

function signOut(complaint) {
  forgetToken();
  session = null;
  navigate(complaint);
}

function showBar(current) {
  const tab = (label, href) => h("a", { href, "aria-current": href === current ? "page" : null }, label);
  show(document.getElementById("bar"),
    h("a.brand", { href: "#/", "aria-label": "Elastrain" },
      h("img", { src: "icon.svg", alt: "" }), h("span.wide", "Elastrain")),
    h("nav", session && [tab("Cluster", "#/"), tab("Jobs", "#/jobs"), tab("Team", "#/team")]),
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

history.scrollRestoration = "manual";
addEventListener("click", noteScrolling);
addEventListener("hashchange", () => navigate());
addEventListener("refused", (event) => signOut(event.detail));
// Another tab has signed in or out. What the last user could see must not stay on this one.
addEventListener("storage", () => (session?.token ?? null) !== token() && navigate());
applyTheme();
navigate();
