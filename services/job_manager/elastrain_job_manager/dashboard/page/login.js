// The form that asks for a token.

import { call, keepToken } from "./api.js";
import { createRef, h, show } from "./dom.js";

export function loginView(root, complaint, onSignedIn) {
  const [field, stay, problem] = [createRef(), createRef(), createRef()];

  async function onsubmit(event) {
    event.preventDefault();
    const token = field.current.value.trim();
    try {
      if (!/^[!-~]+$/.test(token)) throw new Error("That holds characters that no token has. Copy it again.");
      await call("ClusterService/GetCluster", {}, token);
    } catch (error) {
      problem.current.textContent = error.message;
      return;
    }
    keepToken(token, stay.current.checked);
    onSignedIn();
  }

  show(root, h("form.card.login.stack", { onsubmit },
    h("h1", "Sign in"),
    h("label.field", "Token", h("input", { type: "password", required: true, autocomplete: "current-password", ref: field })),
    h("label", h("input", { type: "checkbox", ref: stay }), " Stay signed in on this device"),
    h("p.problem", { role: "alert", ref: problem }, complaint),
    h("button.primary", "Sign in"),
    h("small", "An admin makes a token with ", h("code", "elastrain users add NAME"), ". After ",
      h("code", "elastrain up"), ", yours is in ", h("code", "~/.elastrain/cluster/admin-token"), ".")));
  field.current.focus();
}
