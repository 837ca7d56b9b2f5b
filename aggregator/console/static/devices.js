// Who is contributing, and why not? The server searches, sorts and pages, so any fleet is quick.

import { read } from "./api.js";
import { h } from "./dom.js";
import { NONE, count, plural, size } from "./format.js";
import {
  badge, card, deviceKey, deviceLink, empty, enrolled, heading, hidesCount, noDevices, pager, prose, table, tags, trouble, when,
} from "./parts.js";
import { amend, link } from "./route.js";

const ROWS = 50;
const TYPING_MS = 150;
let typing;

export const title = "Devices";
export const load = (query) => read("devices", { ...query, limit: ROWS });

const narrow = (changes) => amend({ ...changes, offset: "" });

function filters(status, query) {
  const oninput = ({ target }) => {
    clearTimeout(typing);
    typing = setTimeout(() => target.isConnected && narrow({ search: target.value }), TYPING_MS);
  };
  const chip = (label, number, pressed, changes) =>
    h("button.chip", { type: "button", "data-key": label, "aria-pressed": String(pressed), onclick: () => narrow(changes) },
      label, " ", h("b", count(number)));
  const states = Object.entries(status.states).filter(([state, number]) => number || state === query.state);
  const everyone = { state: "", drifting: "", troubled: "", release: "" };
  return h("div.filters",
    h("input", {
      type: "search", "aria-label": "Search devices", placeholder: "Search ids, states, tags and reasons",
      maxlength: 200, value: query.search, oninput,
    }),
    h("div.chips", { role: "group", "aria-label": "Filters" },
      chip("all", enrolled(status) + status.states.revoked, Object.keys(everyone).every((key) => !query[key]), everyone),
      states.map(([state, number]) => chip(state, number, state === query.state, { ...everyone, state })),
      status.drifting > 0 && chip("drifting", status.drifting, Boolean(query.drifting), { ...everyone, drifting: "true" }),
      query.release && chip(`release ${query.release}`, status.serving[query.release] ?? 0, true, everyone)));
}

function columns(status, { sort }) {
  const sortable = (key, title, kind, cell) => ({
    title, kind, cell,
    sorted: { [key]: "ascending", [`-${key}`]: "descending" }[sort],
    header: h("button", { type: "button", onclick: () => narrow({ sort: sort === key ? `-${key}` : key }) }, title),
  });
  return [
    sortable("id", "Device", "lead", (each) => [deviceLink(each), h("div.tags", tags(each))]),
    sortable("state", "State", "corner", (each) => badge(each.state)),
    sortable("attention", "Reason", "prose", trouble),
    sortable("release", "Release", "number", (each) => each.release ?? NONE),
    sortable("windows", "Windows", "number minor", (each) => (hidesCount(each, status) ? "some" : count(each.windows))),
    sortable("updates", "Updates", "number", (each) => count(each.updates.merged)),
    sortable("traffic", "Traffic", "number", ({ traffic }) => size(traffic.up + traffic.down)),
    sortable("last_contact", "Last contact", "number", (each) => when(each.last_contact)),
  ];
}

function refused({ refused }) {
  const rows = refused.map(({ id, reason }) => h("li", h("bdi.name", id), h("p", prose(reason))));
  return rows.length > 0 && card("Refused at the door", plural(rows.length, "device"), h("ul.troubles", rows));
}

export function view({ matched, offset, devices }, status, query) {
  const nothing = empty("No device matches", h("a", { href: link("devices") }, "Clear the search and the filters"));
  return [
    heading("Devices", "Those that need attention come first."),
    h("section.card", enrolled(status) + status.states.revoked
      ? [
        filters(status, query),
        devices.length ? [table(columns(status, query), devices, deviceKey), pager(offset, ROWS, matched, (offset) => amend({ offset }))] : nothing,
      ]
      : noDevices()),
    refused(status),
  ];
}
