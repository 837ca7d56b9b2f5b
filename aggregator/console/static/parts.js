// The pieces that the pages are made of.

import { h } from "./dom.js";
import { ago, count, date, sentence } from "./format.js";
import { link } from "./route.js";

const TONES = {
  training: "info", ready: "good", asleep: "calm", joining: "calm", declined: "warn",
  failing: "bad", offline: "bad", outdated: "bad", cloned: "bad", revoked: "muted",
  live: "good", canary: "info", scoring: "info", held: "warn", "rolled back": "bad",
};

export const toneOf = (state) => TONES[state] ?? "muted";
export const badge = (text, tone = toneOf(text)) => h(`span.badge.${tone}`, text);
export const when = (moment) => h("time", { datetime: moment, title: date(moment) }, ago(moment));
export const empty = (title, ...more) => h("div.empty", h("strong", title), h("p", more));
export const prose = (text) => sentence(text).split("`").map((part, at) => (at % 2 ? h("code", part) : part));
export const banner = (tone, text) => h(`p.banner.${tone}`, prose(text));
export const button = (label, onclick, kind = "plain") =>
  h(`button.${kind}`, { type: "button", "data-key": label, onclick }, label);

export function heading(title, about, ...actions) {
  return h("div.heading", h("div", h("h1", title), h("p", about)), h("div.actions", actions));
}

export function card(title, aside, ...content) {
  return h("section.card", { "data-key": title, tabindex: -1 }, h("header", h("h2", title), h("div.aside", aside)), content);
}

export function tile(label, value, unit, ...detail) {
  return h("section.tile", h("h2", label), h("p.value", value, unit && [" ", h("small", unit)]), h("div.detail", detail));
}

/** Parts are [amount, tone]. The text beside a bar says the same, so a screen reader skips it. */
export function bar(total, ...parts) {
  let start = 0;
  const filled = parts.filter(([amount]) => amount > 0).map(([amount, tone]) => {
    const width = Math.max(0.6, Math.min(100, (100 * amount) / total));
    const x = Math.min(start, 100 - width);
    start += width;
    return h(`rect.${tone}`, { x: `${x}%`, width: `${width}%`, height: "100%" });
  });
  return h("svg.bar", { "aria-hidden": "true" }, filled);
}

export function facts(rows) {
  return h("dl.facts", rows.filter(Boolean).map(([name, ...value]) => h("div", h("dt", name), h("dd", value))));
}

/** A column is {title, cell(row)}, and may have a `kind` (classes), a `header` and a `sorted`. */
export function table(columns, rows, keyOf) {
  const head = columns.map(({ title, kind, header, sorted }) =>
    h("th", { scope: "col", class: kind, "aria-sort": sorted }, header ?? title));
  const body = rows.map((row) =>
    h("tr", { "data-key": keyOf?.(row) }, columns.map(({ title, kind, cell }) => h("td", { class: kind, "data-title": title }, cell(row)))));
  return h("div.table", h("table", h("thead", h("tr", head)), h("tbody", body)));
}

export const deviceKey = ({ id, state }) => `${state === "revoked"} ${id}`;

export function deviceLink({ id, state }) {
  // A replacement may have the id of a device that was revoked.
  return h("a.name", { href: link("device", { id, state: state === "revoked" ? state : "" }) }, h("bdi", id));
}

export function tags(device) {
  const texts = Object.entries(device.tags).map(([key, value]) => `${key}=${value}`);
  const links = texts.map((text) => h("a.tag", { href: link("devices", { search: text }), "data-key": text }, h("bdi", text)));
  return [device.gateway && h("span.tag", "gateway"), links];
}

export const trouble = ({ reason, drift }) => prose(reason ?? (drift ? `Drift: ${drift}` : ""));
export const enrolled = ({ states }) => Object.values(states).reduce((a, b) => a + b) - states.revoked;
// Under secure aggregation, a device says only whether it has any windows.
export const hidesCount = ({ windows }, { privacy }) => Boolean(windows && privacy?.secure_aggregation);
export const liveReleases = ({ release, cohorts }) => [release, ...Object.values(cohorts)];

export function noDevices() {
  return empty("No device has joined yet", "Run ", h("code", "covey token"), " on the server, then ",
    h("code", "covey agent --join TOKEN --data LOGS"), " on each device.");
}

export function pager(offset, limit, total, go) {
  const step = (label, to, possible) =>
    h("button.plain", { type: "button", "aria-disabled": String(!possible), onclick: () => possible && go(to) }, label);
  return h("footer.pager",
    h("span", `${count(Math.min(offset + 1, total))}–${count(Math.min(offset + limit, total))} of ${count(total)}`),
    total > limit && h("div.actions",
      step("Previous", Math.max(0, offset - limit), offset > 0),
      step("Next", offset + limit, offset + limit < total)));
}
