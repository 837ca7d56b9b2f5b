// One device: how it stands, what it holds, and what it costs.

import { read } from "./api.js";
import { byKind } from "./cost.js";
import { h } from "./dom.js";
import { NONE, ago, capital, count, date, figure, percent, plural, sentence, size } from "./format.js";
import { badge, banner, bar, card, empty, facts, heading, hidesCount, prose, tags, tile, toneOf, when } from "./parts.js";
import { link } from "./route.js";
import * as steer from "./steer.js";

const OUTCOMES = {
  merged: "Merged",
  returned: "Too late, and kept for its next round",
  capped: "Capped for their size",
  rejected: "Rejected as unsound",
  discarded: "Discarded by an operator's change",
};

export const title = "Device";
export const section = "devices";
export const load = (query) => read("devices", { id: "", ...query, limit: 1 });

function data(device, status) {
  if (device.windows === null) return tile("Data", NONE, "", "It has not reported any");
  if (hidesCount(device, status)) return tile("Data", "Some", "", "Secure aggregation hides how much");
  return tile("Data", count(device.windows), "windows", `And ${count(device.held_out)} held out`);
}

function spending({ billed, traffic }, budget) {
  if (!budget) return tile("Traffic", size(traffic.up + traffic.down), "", "The job sets no byte budget");
  const share = billed / budget.bytes;
  return tile("Byte budget", size(billed), `of ${size(budget.bytes)}`,
    bar(1, [share, share > 0.9 ? "warn" : "accent"]), `${percent(share)} of a ${budget.period}'s budget`);
}

function driftOf({ drift, release, state }) {
  const said = (label, tone, text) => card("Drift", badge(label, tone), h("p.inset", sentence(text)));
  if (drift) return said("drifting", "warn", drift);
  if (!release) return said("unknown", "muted", "it has no model to compare its readings with.");
  if (toneOf(state) === "bad" || state === "revoked") return said("unknown", "muted", `it is ${state}, so its last word may be out of date.`);
  return said("none", "good", "it reports no difference between its live readings and those that its release learned.");
}

function liveOf({ last_prediction, live, unknown_classes, faults }) {
  return card("Live", "", facts([
    ["Last prediction", last_prediction ? when(last_prediction) : "None reported"],
    live && [`On ${plural(live.windows, "new window")}`, live.rmse === null ? percent(live.accuracy) : `RMSE ${figure(live.rmse)}`],
    ...Object.entries(unknown_classes).map(([name, windows]) => [["Unknown class ", h("bdi", name)], plural(windows, "window")]),
  ]), faults.length > 0 && h("ul.troubles", faults.toReversed().map(({ time, text }) => h("li", when(time), h("p", prose(text))))));
}

export function view({ devices: [device] }, status, query) {
  if (!device) {
    return [
      heading(h("bdi", query.id ?? "Device"), ""),
      h("section.card", empty("There is no such device", h("a", { href: link("devices") }, "See all devices"))),
    ];
  }
  const { id, state, reason, release } = device;
  const cohort = Object.keys(status.cohorts).find((name) => status.cohorts[name] === release);
  const others = cohort ? `Live for ${cohort}` : `The live release is ${status.release ?? "none"}`;
  const live = release === status.release ? "The live release" : others;
  return [
    heading([h("bdi", id), badge(state)], tags(device), state !== "revoked" && steer.revoke(id), !device.gateway && steer.forget(id)),
    h("div.banners", reason && banner(toneOf(state) === "bad" ? "bad" : "warn", reason)),
    h("div.tiles",
      tile("Last contact", capital(ago(device.last_contact)), "", date(device.last_contact),
        device.version && h("div", h("bdi", `Covey ${device.version}`))),
      tile("Release", release ?? NONE, "", release ? live : "It has no model yet"),
      data(device, status),
      spending(device, status.budget)),
    h("div.columns",
      h("div.stack",
        liveOf(device),
        driftOf(device),
        card("Updates", "", facts(Object.entries(OUTCOMES).map(([key, label]) => [label, count(device.updates[key])])))),
      byKind(device.traffic)),
  ];
}
