// Where a job's result came from, and the buttons that repeat it, tag it, and save its code and its history.

import { actionButton, ask } from "./actions.js";
import { call, download, list } from "./api.js";
import { saveCsv } from "./csv.js";
import { h } from "./dom.js";
import { countOf } from "./format.js";
import { card, checkbox, facts, idLink, table } from "./parts.js";

export function provenanceCard(job, me, refresh) {
  const { git, inputs } = job.spec;
  const { deviceTypes = [], libraries = {}, inputs: origins = {}, rerunOf, fromCheckpoint } = job.provenance ?? {};
  const tree = { true: "clean", false: "with changes that are not committed" }[git?.clean];
  const input = ([name, source]) =>
    h("div", h("code", `${name} = ${source}`), " ", Object.hasOwn(origins, name) && origins[name].jobIds.slice(0, 20).map(idLink));
  const hasCode = me.id === job.user && job.spec.workdirDigest && !job.filesExpired;
  const versions = Object.entries(libraries).sort();
  const showLibraries = () => ask(`Libraries of job ${job.id}`,
    h("div.files", table(versions, [["Name", ([name]) => name], ["Version", ([, version]) => version, "text"]])));
  return card("Provenance", null,
    facts({
      "Rerun of": rerunOf && [
        idLink(rerunOf), fromCheckpoint && "from its checkpoint ",
        h("a", { href: `#/compare?jobs=${rerunOf},${job.id}` }, "Compare"),
      ],
      Commit: git && [h("code", git.commit.slice(0, 10)), [git.branch, tree].filter(Boolean).map((text) => `, ${text}`)],
      Inputs: Object.keys(inputs).length > 0 && Object.entries(inputs).sort().map(input),
      Image: job.spec.image && h("code", job.provenance?.image?.digest || job.provenance?.image?.id || job.spec.image),
      Mounts: job.spec.mounts.join(", "),
      Devices: deviceTypes.join(", "),
      Libraries: versions.length > 0 && h("button.plain", { onclick: showLibraries }, countOf(versions.length, "version")),
    }),
    h("div.line",
      me.id === job.user && actionButton("rerun", "Rerun", () => rerun(job)),
      hasCode && actionButton("code", "Download its code", () => download({ job: job.id, code: true }), "", "Download"),
      actionButton("tags", "Tags", () => editTags(job, refresh)),
      Object.keys(job.metrics).length > 0 && actionButton("history", "History as CSV", () => saveHistory(job))));
}

async function rerun({ id, name }) {
  const { warnings } = await call("JobService/RerunJob", { name, validateOnly: true });
  const requestId = crypto.getRandomValues(new Uint32Array(4)).join("-");
  ask(`Rerun job ${id}?`, [
    h("p", "The new job gets the same files, seed, settings and inputs."),
    warnings.map((sentence) => h("p.problem", `The result may differ. ${sentence}`)),
    h("label", checkbox("fromCheckpoint"), " Go on from its last checkpoint."),
  ], h("button.primary", "Rerun the job"), async ({ fromCheckpoint }) => {
    const { job } = await call("JobService/RerunJob", { name, requestId, fromCheckpoint: fromCheckpoint.checked });
    location.hash = `#/jobs/${job.id}`;
  });
}

function editTags({ id, name, spec }, refresh) {
  const field = h("input", { name: "tags", value: spec.tags.join(" ") });
  ask(`Tags of job ${id}`, [h("label.field", "Tags", field), h("small", "Parted by spaces. Every user can see them.")],
    h("button.primary", "Save the tags"), ({ tags }) => {
      const add = tags.value.split(/[\s,]+/).filter(Boolean);
      return call("JobService/TagJob", { name, add, remove: spec.tags.filter((tag) => !add.includes(tag)) }).then(refresh);
    });
}

async function saveHistory({ id, name }) {
  const rows = await list("HistoryService/ListMetricRows", "rows", { name });
  const names = [...new Set(rows.flatMap((row) => Object.keys(row.values)))].sort();
  const cells = ({ step, createTime, values }) =>
    [Number(step), createTime, ...names.map((each) => (Object.hasOwn(values, each) ? Number(values[each]) : null))];
  saveCsv(`job-${id}-history.csv`, ["step", names.includes("time") ? "report_time" : "time", ...names], rows.map(cells));
}
