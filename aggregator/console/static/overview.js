// Is it learning, and does anything need a person?

import { read } from "./api.js";
import { chart } from "./chart.js";
import { h } from "./dom.js";
import { NONE, capital, count, figure, percent, plural, sentence, size } from "./format.js";
import {
  badge, bar, card, deviceLink, empty, enrolled, heading, liveReleases, noDevices, tile, toneOf, trouble,
} from "./parts.js";
import { deployment } from "./releases.js";
import { link } from "./route.js";
import * as steer from "./steer.js";

const MOST_TROUBLES = 4;

export const title = "Overview";

export async function load() {
  const parts = [read("rounds"), read("releases"), read("devices", { limit: MOST_TROUBLES })];
  return Object.assign({}, ...(await Promise.all(parts)));
}

function activity({ open_rounds: open, round, rounds, done, paused, waiting }) {
  const sum = (key) => count(open.reduce((total, each) => total + each[key], 0));
  if (open.length) {
    const which = open.length > 1 ? `${open.length} open rounds` : `Round ${count(open[0].round)}`;
    return `${which}${open[0].cohort ? ` for ${open[0].cohort}` : ""}: ${sum("answered")} of ${sum("chosen")} answered`;
  }
  if (done) return "The job is done";
  if (paused) return "Paused";
  return sentence(waiting ?? (rounds && round >= rounds ? "The last round is merged" : "Between rounds"));
}

function tiles(status) {
  const { states, traffic, release, round, rounds, open_rounds: [open] } = status;
  const devices = enrolled(status), working = states.ready + states.training + states.asleep;
  const serving = liveReleases(status).reduce((sum, each) => sum + (status.serving[each] ?? 0), 0);
  const own = Object.keys(status.cohorts).length, sent = traffic.up + traffic.down;
  const part = open && !open.cohort ? open.answered / open.chosen : 0;
  return h("div.tiles",
    tile("Rounds", count(round), rounds ? `of ${count(rounds)}` : "",
      rounds ? bar(rounds, [round + part, "accent"]) : bar(1, [part, "accent"]), activity(status)),
    tile("Devices contributing", count(working), `of ${count(devices)}`,
      bar(devices, [working, "accent"]),
      working < devices ? `${count(devices - working)} not contributing` : devices ? "All of them" : "None has joined"),
    tile("Live release", release ?? NONE, [own && `and ${plural(own, "cohort")}`, status.pinned && "pinned"].filter(Boolean).join(", "),
      bar(devices, [serving, "accent"]), release ? `On ${count(serving)} of ${plural(devices, "device")}` : "None yet"),
    tile("Traffic", size(sent), "", bar(traffic.dense, [traffic.dense && sent, "accent"]),
      traffic.ratio ? `Float32 would send ${figure(traffic.ratio)}× as much` : "No update yet"));
}

function scores(releases, status) {
  const classifies = status.task === "classify";
  return chart({
    title: classifies ? "Held-out accuracy" : "Held-out loss",
    points: releases.filter((each) => !each.cohort).map(({ round, metrics }) => [round, classifies ? metrics.accuracy : metrics.loss]),
    lastRound: status.round,
    blank: status.release ? "No candidate was scored." : "Every few rounds, the devices score a candidate on data that it never saw.",
    ...(classifies && { format: percent, ceiling: 1 }),
  });
}

function fleet(status, devices) {
  const states = Object.entries(status.states).filter(([, number]) => number);
  if (!states.length) return card("Devices", "", noDevices());
  const troubled = devices.filter((each) => trouble(each) && each.state !== "revoked");
  return card("Devices", h("a", { href: link("devices") }, "All devices"),
    h("div.inset",
      bar(enrolled(status) + status.states.revoked, ...states.map(([state, number]) => [number, toneOf(state)])),
      h("div.legend", states.map(([state, number]) =>
        h(`a.${toneOf(state)}`, { href: link("devices", { state }) }, h("b", count(number)), ` ${state}`)))),
    troubled.length
      ? h("ul.troubles", troubled.map((each) => h("li", h("div", deviceLink(each), badge(each.state)), h("p", trouble(each)))))
      : empty("All is well", "A device that is not contributing shows here, with its reason."));
}

export function view({ rounds, releases, devices }, status) {
  return [
    heading(h("bdi", status.name), `${capital(status.task)} · ${plural(enrolled(status), "device")}`,
      status.paused ? steer.resume() : !status.done && steer.pause()),
    tiles(status),
    h("div.columns",
      chart({
        title: "Training loss", points: rounds.map((each) => [each.round, each.train_loss]), lastRound: status.round,
        blank: status.round ? "In this job, the devices report no loss." : "The loss appears when the first round is merged.",
      }),
      scores(releases, status)),
    h("div.columns", fleet(status, devices), deployment(status, h("a", { href: link("releases") }, "All releases"))),
  ];
}
