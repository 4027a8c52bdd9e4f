// The end of a job's log, live.

import { stream } from "./api.js";
import { h, show } from "./dom.js";
import { size } from "./format.js";
import { card } from "./parts.js";
import { poll } from "./polling.js";

const ENDED_MS = 10_000; // a job that ran out of time can go on
const TAIL_BYTES = 256 * 1024;
const MOST_LINES = 2000;
const MOST_LINE_CHARACTERS = 4000;
const ESCAPES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\))/g;
const CONTROLS = /[\x00-\x08\x0b-\x1f\x7f]/g;

/** `isOver` tells whether the run has ended. */
export function logCard(root, signal, job, run, isOver) {
  show(root, card("Log", h("small"), h("pre.terminal", { tabindex: 0 }, h("span"), h("span"))));
  // Lines are added to these by hand, so that a new one does not cost a comparison of all.
  const [note, screen, finished, unfinished] = root.querySelectorAll("small, pre, span");
  let offset = 0;
  let decoder = new TextDecoder();
  let rest = "";
  let isWhole = true;

  function write(bytes, at, next) {
    const follows = screen.scrollHeight - screen.scrollTop - screen.clientHeight < 20;
    if (at > offset) {
      [decoder, rest, isWhole] = [new TextDecoder(), "", false];
      finished.replaceChildren();
    }
    offset = next;
    const lines = (rest + decoder.decode(bytes, { stream: true })).split("\n");
    rest = lines.pop().slice(-4 * MOST_LINE_CHARACTERS);
    isWhole &&= finished.childNodes.length + lines.length <= MOST_LINES;
    finished.append(...lines.slice(-MOST_LINES).map((line) => `${asDisplayed(line)}\n`));
    for (let extra = finished.childNodes.length - MOST_LINES; extra > 0; extra--) finished.firstChild.remove();
    unfinished.textContent = asDisplayed(rest);
    if (follows) screen.scrollTop = screen.scrollHeight;
  }

  poll(signal, async () => {
    const isLast = isOver();
    let received = 0;
    const request = { name: job.name, run, offsetBytes: offset, tailBytes: TAIL_BYTES };
    for await (const reply of stream("JobService/ReadLog", request)) {
      const bytes = Uint8Array.from(atob(reply.data), (character) => character.charCodeAt(0));
      write(bytes, Number(reply.offsetBytes), Number(reply.nextOffsetBytes));
      received += bytes.length;
      if (received > 2 * TAIL_BYTES) return 1000; // the job writes faster than this reads, so skip ahead
    }
    const command = h("code", `elastrain logs ${job.id}`);
    show(note, isWhole ? size(offset) : [`The end of ${size(offset)}. `, command, " prints more."]);
    return isLast ? ENDED_MS : 1000;
  });
}

/** What a terminal would be left showing: a progress bar's last state, and no colour codes. */
function asDisplayed(line) {
  const shown = line.replace(ESCAPES, "").split("\r").map((part) => part.replace(CONTROLS, "")).findLast(Boolean) ?? "";
  return shown.length > MOST_LINE_CHARACTERS ? `…${shown.slice(-MOST_LINE_CHARACTERS)}` : shown;
}
