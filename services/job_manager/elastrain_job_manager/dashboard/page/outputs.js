// The files that one run of a job left, as downloads.

import { actionButton } from "./actions.js";
import { call, download } from "./api.js";
import { h, show } from "./dom.js";
import { countOf, size } from "./format.js";
import { card, nothing, table } from "./parts.js";
import { poll } from "./polling.js";

const SHOWN_FILES = 200;

/** Listing a running job's files makes its node store them, so unless `areSettled` that waits for a request. */
export function outputsCard(root, signal, job, run, areSettled) {
  let isWanted = areSettled;

  function draw(content) {
    const onclick = () => {
      isWanted = true;
      refresh();
    };
    if (signal.aborted) return;
    show(root, card("Outputs", h("div", !areSettled && h("button.plain", { onclick }, "List its files")), content));
  }

  function name(entry) {
    const fetchIt = () => download({ job: job.id, run, path: entry.path });
    if (entry.digest) return actionButton(`file ${entry.path}`, readable(entry.path), fetchIt, ".link", "Download");
    return [readable(entry.path), h("span.quiet", ` → ${readable(entry.linkTarget)}`)];
  }

  function listing(entries) {
    const files = entries.filter((entry) => entry.digest || entry.linkTarget);
    const total = files.reduce((sum, file) => sum + Number(file.sizeBytes), 0);
    const command = `elastrain outputs ${job.id} DIR`;
    return !files.length ? nothing("It has written no file.") : [
      h("div.files", table(files.slice(0, SHOWN_FILES), [
        ["File", name, "text"],
        ["Size", (file) => (file.digest ? size(file.sizeBytes) : "link"), "figure"],
      ])),
      h("p", h("small", `${countOf(files.length, "file")}, ${size(total)}. `,
        files.length > SHOWN_FILES && `These are the first ${SHOWN_FILES}. `, h("code", command), " fetches all.")),
    ];
  }

  draw(nothing(areSettled ? "Listing its files…" : "They are listed here when it ends."));
  const refresh = poll(signal, async () => {
    if (!isWanted) return Infinity;
    const request = { name: job.name, run };
    try {
      const [{ entries }, saved] = await Promise.all([
        call("JobService/GetOutputs", request),
        call("JobService/GetCheckpoint", request),
      ]);
      const hasCheckpoint = saved.manifestDigests.length > 0 || saved.files?.entries.length > 0;
      const command = h("code", `elastrain outputs ${job.id} DIR --checkpoint`);
      draw([listing(entries), hasCheckpoint && h("p", h("small", command, " fetches its last checkpoint."))]);
    } catch (error) {
      draw(h("p.problem", `${error.message} The page tries again.`));
      throw error;
    }
    isWanted = false;
    return Infinity;
  });
}

/** In the API, a byte of a name that is not UTF-8 stands as U+EF00 plus its value. */
const readable = (path) => path.replace(/[\uef80-\uefff]/g, (each) => `\\x${each.charCodeAt(0).toString(16).slice(2)}`);
