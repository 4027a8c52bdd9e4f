// A job's output files, as downloads.

import { call, token } from "./api.js";
import { h, show } from "./dom.js";
import { countOf, size } from "./format.js";
import { card, hasEnded, nothing, table } from "./parts.js";

const SHOWN_FILES = 200;

/** Returns a function that takes the job whenever that has been read again. */
export function outputsCard(root) {
  let job;
  let hasFinalFiles = false;

  // Listing a running job's files makes its node store them, so that is done only on request.
  async function load() {
    draw(nothing("Listing its files…"));
    try {
      const { entries } = await call("JobService/GetOutputs", { name: job.name });
      const files = entries.filter((entry) => entry.digest);
      const total = files.reduce((sum, file) => sum + Number(file.sizeBytes), 0);
      draw(!files.length ? nothing("It has written no file.") : [
        h("div.files", table(files.slice(0, SHOWN_FILES), [
          ["File", (file) => h("button.link", { onclick: () => download(job, file) }, file.path), "text"],
          ["Size", (file) => size(file.sizeBytes), "figure"],
        ])),
        h("small", `${countOf(files.length, "file")}, ${size(total)}. `,
          h("code", `elastrain outputs ${job.id} DIR`), " fetches all."),
      ]);
    } catch (error) {
      draw(h("p.problem", error.message));
    }
  }

  function draw(content) {
    show(root, card("Outputs", !hasEnded(job) && h("button.plain", { onclick: load }, "List its files"), content));
  }

  return (latest) => {
    job = latest;
    if (job.filesExpired) draw(nothing("They were deleted for their age."));
    else if (hasEnded(job) && !hasFinalFiles) load();
    else if (!root.firstChild) draw(nothing("They are listed here when it ends."));
    hasFinalFiles = hasEnded(job);
  };
}

function download(job, file) {
  const fields = Object.entries({ token: token(), job: job.id, path: file.path });
  const form = h("form", { method: "post", action: "download", hidden: true },
    fields.map(([name, value]) => h("input", { type: "hidden", name, value })));
  document.body.append(form);
  form.submit();
  form.remove();
}
