// Who held which device, and when.

import { call, now } from "./api.js";
import { h, show } from "./dom.js";
import { clock, day, moment, span, whole } from "./format.js";
import { card, colourOf, nothing, userLink, width } from "./parts.js";
import { poll } from "./polling.js";

const [MINUTE, HOUR, DAY] = [60_000, 3_600_000, 86_400_000];
const WINDOWS = { "10 min": 10 * MINUTE, "1 h": HOUR, "6 h": 6 * HOUR, "24 h": DAY, "7 d": 7 * DAY };
const TICKS = [[1000, 1, 2, 5, 15, 30], [MINUTE, 1, 2, 5, 15, 30], [HOUR, 1, 2, 6, 12], [DAY, 1, 2]]
  .flatMap(([unit, ...counts]) => counts.map((count) => count * unit));
const byNumber = new Intl.Collator("en", { numeric: true }).compare;

let chosen = "1 h";

/** Returns a function that takes the present devices' ids, so that idle ones get a row too. */
export function timelineCard(root, signal) {
  let timeline = null;
  let shown = chosen;
  let deviceIds = [];

  function draw() {
    const choice = (label) => h("button", {
      "aria-pressed": String(label === shown),
      onclick() {
        chosen = label;
        refresh();
      },
    }, label);
    show(root, card("Who held which device", h("div.choices", Object.keys(WINDOWS).map(choice)),
      timeline && chart(timeline, deviceIds, root.clientWidth < 600 ? 3 : 8)));
  }

  const refresh = poll(signal, async () => {
    const asked = chosen;
    timeline = await call("HistoryService/GetTimeline", { startTime: new Date(now() - WINDOWS[asked]) });
    shown = asked;
    draw();
    const pixel = (Date.parse(timeline.endTime) - Date.parse(timeline.startTime)) / 1000;
    return Math.min(Math.max(timeline.holds.length ? pixel : 0, 2000), MINUTE);
  });
  draw();

  return (ids) => {
    if (ids.join() === deviceIds.join()) return;
    deviceIds = ids;
    draw();
  };
}

function chart(timeline, deviceIds, mostTicks) {
  const [start, end] = [Date.parse(timeline.startTime), Date.parse(timeline.endTime)];
  const along = (time) => (time - start) / (end - start);
  const rows = new Map(deviceIds.map((id) => [id, []]));
  for (const hold of timeline.holds) {
    if (!rows.has(hold.deviceId)) rows.set(hold.deviceId, []);
    rows.get(hold.deviceId).push({ ...hold, start: Date.parse(hold.startTime), end: Date.parse(hold.endTime) });
  }
  if (!rows.size) return nothing("The cluster has no device yet.");

  function bar(hold) {
    const [left, right] = [along(hold.start), along(hold.end)];
    const others = hold.jobCount > 1 ? `, and ${whole(hold.jobCount - 1)} shorter` : "";
    return h(hold.jobId % 2 ? "a" : "a.even", {
      href: `#/jobs/${hold.jobId}`,
      tabindex: -1,
      title: `Job ${hold.jobId}, ${hold.displayName} (${hold.user})${others}\n` +
        `From ${moment(hold.startTime)}, for ${span(hold.startTime, hold.endTime)}`,
      style: {
        left: width(left),
        width: width(right - left),
        top: width(hold.lane / hold.group.lanes),
        height: width(1 / hold.group.lanes),
        "--colour": colourOf(hold.user),
      },
    }, right - left > 0.04 && hold.group.lanes < 3 && h("span", hold.displayName));
  }

  return [
    h("div.timeline", { style: { "--row": rows.size > 16 ? "16px" : rows.size > 8 ? "24px" : "32px" } },
      [...rows.keys()].sort(byNumber).map((id) =>
        [h("small", { title: id }, id), h("div.track", inLanes(rows.get(id)).map(bar))]),
      h("div.axis", ticks(start, end, mostTicks).map(([time, label]) =>
        h("small", { style: { left: width(along(time)) } }, label)))),
    h("div.line.legend", [...new Set(timeline.holds.map((hold) => hold.user))].sort().map(userLink),
      timeline.truncated && h("small.end", "Earlier holds are too many to show.")),
  ];
}

/** Holds that overlap, as on a shared device, form a group that divides the row's height between them. */
function inLanes(holds) {
  let laneEnds = [];
  let group;
  return holds.map((hold) => {
    if (laneEnds.every((end) => end <= hold.start)) [laneEnds, group] = [[], {}];
    const free = laneEnds.findIndex((end) => end <= hold.start);
    const lane = free < 0 ? laneEnds.length : free;
    laneEnds[lane] = hold.end;
    group.lanes = laneEnds.length;
    return { ...hold, lane, group };
  });
}

/** Round local times, away from the ends, where a label would stick out. */
function ticks(start, end, most) {
  const step = TICKS.find((each) => (end - start) / each <= most) ?? 7 * DAY;
  const zone = new Date(end).getTimezoneOffset() * MINUTE;
  const margin = (end - start) / (4 * most);
  const found = [];
  for (let time = Math.ceil((start + margin - zone) / step) * step + zone; time < end - margin; time += step) {
    found.push([time, (time - zone) % DAY ? clock(time, step < MINUTE) : day(time)]);
  }
  return found;
}
