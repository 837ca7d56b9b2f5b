// What does it cost, in bytes and in privacy?

import { read } from "./api.js";
import { chart } from "./chart.js";
import { h } from "./dom.js";
import { NONE, capital, figure, plural, size } from "./format.js";
import { badge, bar, card, deviceLink, empty, facts, heading, table, tile } from "./parts.js";
import { link } from "./route.js";

const HEAVIEST = 5;

export const title = "Cost";

export async function load() {
  const parts = [read("rounds"), read("devices", { sort: "-traffic", limit: HEAVIEST })];
  return Object.assign({}, ...(await Promise.all(parts)));
}

const both = ({ up, down }) => up + down;

export function byKind(traffic) {
  const kinds = Object.entries(traffic.by_kind).map(([kind, ways]) => ({ kind, ...ways }));
  const columns = [
    { title: "Kind", kind: "lead", cell: ({ kind }) => capital(kind) },
    { title: "Share", kind: "share", cell: (each) => bar(both(traffic), [both(each), "accent"]) },
    { title: "Up", kind: "number", cell: ({ up }) => size(up) },
    { title: "Down", kind: "number", cell: ({ down }) => size(down) },
  ];
  return card("Traffic by kind", "", kinds.length
    ? table(columns, kinds.sort((a, b) => both(b) - both(a)))
    : empty("No traffic yet", "Every MQTT byte is counted, from enrolment on."));
}

function heaviest(devices) {
  const rows = devices.map((each) => h("li",
    h("div.row", deviceLink(each), h("span.quiet", size(both(each.traffic)))),
    bar(both(devices[0].traffic), [both(each.traffic), "accent"])));
  return card("Heaviest devices", h("a", { href: link("devices", { sort: "-traffic" }) }, "All devices"),
    rows.length ? h("ul.shares", rows) : empty("No device has joined yet", ""));
}

function privacy(state) {
  if (!state) {
    return card("Privacy", badge("off"), empty("No privacy setting is on",
      "Each update can be read here, and the model has no stated bound. See ", h("code", "[privacy]"), " in the job file."));
  }
  const { epsilon, spent, group } = state, bounded = epsilon !== null;
  const masks = group ? `${plural(group, "device")}, ${plural(state.neighbours, "neighbour")} each` : "On";
  return card("Privacy", "",
    bounded && h("div.inset",
      h("p.value", `ε ${figure(spent)} `, h("small", `of ${figure(epsilon)} spent`)),
      bar(epsilon, [spent, spent > 0.9 * epsilon ? "warn" : "accent"])),
    facts([
      ["Secure aggregation", state.secure_aggregation ? masks : "Off"],
      bounded ? ["Delta", figure(state.delta)] : ["Differential privacy", "Off"],
      bounded && ["Noise multiplier", figure(state.noise_multiplier)],
      bounded && ["Noise against the signal", state.noise_to_signal === null ? NONE : `${figure(state.noise_to_signal)}×`],
    ]));
}

export function view({ rounds, devices }, status) {
  const { traffic, budget } = status;
  return [
    heading("Cost", "MQTT bytes, both ways, against the same exchanges as float32 weights."),
    h("div.tiles",
      tile("Traffic", size(both(traffic)), "", `${size(traffic.up)} up, ${size(traffic.down)} down`),
      tile("As float32", traffic.ratio ? size(traffic.dense) : NONE, "", traffic.ratio ? `${figure(traffic.ratio)}× as much` : "No update yet"),
      tile("Idle link", size(status.idle_mb_per_month * 1e6), "a month", "For each device, as billed"),
      tile("Byte budget", budget ? size(budget.bytes) : NONE, budget && `a ${budget.period}`, budget ? "For each device" : "The job sets none")),
    h("div.columns",
      chart({
        title: "Traffic so far", points: rounds.map((each) => [each.round, each.bytes]), lastRound: status.round,
        format: size, blank: "It appears when the first round is merged.",
      }),
      privacy(status.privacy)),
    h("div.columns", byKind(traffic), heaviest(devices)),
  ];
}
