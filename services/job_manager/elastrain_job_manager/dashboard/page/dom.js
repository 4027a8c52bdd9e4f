// Preact, with selectors for tags. The vendored file is dist/preact.mjs of its npm package, unchanged.

import { createElement, render } from "./vendor/preact-11.3.0.js";

export { createRef } from "./vendor/preact-11.3.0.js";

/** h("a.button.small", { href }, "text", ...). A click must not land on a look-alike, so a `key` tells those apart. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  return createElement(tag, { class: classes.join(" ") || null, ...attributes }, children);
}

export const show = (parent, ...children) => render(children, parent);

/** Like `h`, but a real element, for the caller to place. */
export function element(...description) {
  const holder = document.createElement("div");
  render(h(...description), holder);
  return holder.firstChild;
}
