// The last output of the worker that made a job fail.

import { h, show } from "./dom.js";
import { card } from "./parts.js";

const EXCEPTION = /^(\[rank\d+\]: )?[\w.]*(Error|Exception|Exit|Interrupt)\b/;
const LINES_ABOVE_PX = 130;

/** Returns a function that takes the output. It is scrolled to the exception, which Keras follows with many lines. */
export function errorCard(root) {
  let shown = "";
  return (output) => {
    if (output === shown) return;
    shown = output;
    const lines = output.trimEnd().split(/^/m);
    const at = lines.findLastIndex((line) => EXCEPTION.test(line));
    const [cause, ...after] = lines.splice(at); // without an exception, the last line
    show(root, output.trim() && card("Error", null,
      h("pre.terminal", { tabindex: 0 }, lines.join(""), h("mark", cause), after.join(""))));
    const mark = root.querySelector("mark");
    if (mark) mark.parentNode.scrollTop = mark.offsetTop - LINES_ABOVE_PX;
  };
}
