// Buttons and dialogs that change something. Each acts once, however often it is clicked.

import { createRef, element, h } from "./dom.js";

const REST_MS = 700; // longer than a double click or a double tap
const busy = new Set();

/**
 * It stays the same element while `key` does, so it keeps the focus when Pause turns into Resume.
 * If `action` fails, a dialog says why.
 */
export function actionButton(key, label, action, classes = "", verb = label) {
  async function onclick({ currentTarget: button, detail: clicks }) {
    if (busy.has(key) || clicks > 1) return;
    busy.add(key);
    button.ariaDisabled = "true";
    const rest = new Promise((resolve) => setTimeout(resolve, REST_MS));
    try {
      await action();
    } catch (error) {
      if (!error.code) reportError(error); // a fault of the page's own
      if (button.isConnected) ask(`${verb} failed`, h("p.problem", { role: "alert" }, error.message));
    }
    await rest;
    busy.delete(key);
    button.ariaDisabled = null;
  }
  return h(`button${classes}`, { onclick, key, "aria-disabled": busy.has(key) || null }, label);
}

/** A dialog that stays open, with the reason, if its action is refused. That gets the form's fields, by name. */
export function ask(title, content, confirmation, action) {
  const problem = createRef();
  let isSending = false;

  async function onsubmit(event) {
    event.preventDefault();
    if (isSending) return;
    isSending = true;
    try {
      await action(event.target.elements);
      dialog.close();
    } catch (error) {
      problem.current.textContent = error.message;
    }
    isSending = false;
  }

  const dialog = element("dialog.card", { "aria-label": title }, h("form.stack", { onsubmit, novalidate: true, autocomplete: "off" },
    h("h2", title), content, confirmation && h("p.problem", { role: "alert", ref: problem }),
    h("div.line", h("button.end", { type: "button", onclick: () => dialog.close() }, "Back"), confirmation)));
  // The second click of the pair that opened it can land on one of its buttons.
  dialog.addEventListener("click", (event) => {
    if (event.detail < 2 || !event.target.matches("button")) return;
    event.preventDefault();
    event.stopPropagation();
  }, { capture: true });
  dialog.addEventListener("close", () => dialog.remove());
  document.querySelector("main").append(dialog);
  dialog.showModal();
}
