// The form that asks for a token.

import { call, keepToken } from "./api.js";
import { h } from "./dom.js";

export function loginView(root, complaint, onSignedIn) {
  const field = h("input", { type: "password", required: true, autocomplete: "current-password" });
  const stay = h("input", { type: "checkbox" });
  const problem = h("p.problem", { role: "alert" }, complaint);

  async function onsubmit(event) {
    event.preventDefault();
    const token = field.value.trim();
    try {
      if (!/^[!-~]+$/.test(token)) throw new Error("That holds characters that no token has. Copy it again.");
      await call("ClusterService/GetCluster", {}, token);
    } catch (error) {
      problem.textContent = error.message;
      return;
    }
    keepToken(token, stay.checked);
    onSignedIn();
  }

  root.append(h("form.card.login.stack", { onsubmit },
    h("h1", "Sign in"),
    h("label.field", "Token", field),
    h("label", stay, " Stay signed in on this device"),
    problem,
    h("button.primary", "Sign in"),
    h("small", "An admin makes a token with ", h("code", "elastrain users add NAME"), ". After ",
      h("code", "elastrain up"), ", yours is in ", h("code", "~/.elastrain/cluster/admin-token"), ".")));
  field.focus();
}
