// What is deployed where?

import { download, read } from "./api.js";
import { h } from "./dom.js";
import { NONE, count, date, figure, percent, plural, sentence } from "./format.js";
import { badge, bar, button, card, empty, enrolled, heading, liveReleases, table, when } from "./parts.js";
import { link } from "./route.js";
import * as steer from "./steer.js";

const MOST_SHARES = 6;

export const title = "Releases";
export const load = () => read("releases");

function rollout({ release, round, cohort, phase, stage, stages, canaries, installed, soak_ends }, { release: live, pinned }) {
  const steps = ["Gate", ...stages.map(percent), "All"];
  const at = phase === "gate" ? 0 : Math.max(stage, 1);
  const share = `${count(installed)} of ${count(canaries)} ${canaries === 1 ? "canary" : "canaries"}`;
  const about = {
    gate: "Devices are scoring it on their held-out data.",
    held: "It passed the gate, and waits for approval.",
    install: canaries ? `It is installed on ${share}.` : "It waits for a device to try it on.",
    soak: `It is serving on ${share}, until ${date(soak_ends)}.`,
    check: "The canaries are scoring it again.",
  }[phase];
  return h("div.rollout", { "data-key": `${round} ${cohort}` },
    h("div.row",
      h("div", h("strong", release ? `Release ${release} is on its way` : `Round ${count(round)}'s candidate`),
        cohort && [" ", h("span.tag", h("bdi", cohort))], h("p", about)),
      h("div.actions", release && phase !== "gate" && steer.stop(release, live, phase === "held", pinned), phase === "held" && steer.approve(release))),
    h("ol.steps", steps.map((label, index) =>
      h("li", { class: index < at && "passed", "aria-current": index === at && phase !== "held" && "step" }, label))));
}

/** Which releases the devices have, and the one that is on its way. */
export function deployment(status, aside) {
  const total = enrolled(status);
  const shares = Object.entries(status.serving).sort((a, b) => b[1] - a[1]).slice(0, MOST_SHARES).sort((a, b) => b[0] - a[0]);
  const rows = shares.map(([release, number]) => {
    const state = liveReleases(status).includes(Number(release)) ? "live" : Number(release) === status.rollout?.release && "canary";
    const cohort = Object.keys(status.cohorts).find((name) => status.cohorts[name] === Number(release));
    return h("li", { "data-key": release },
      h("div.row",
        h("div", h("a.name", { href: link("devices", { release }) }, `Release ${release}`),
          state && badge(state), cohort && [" ", h("span.tag", h("bdi", cohort))]),
        h("span.quiet", plural(number, "device"))),
      bar(total, [number, { live: "accent", canary: "info" }[state] ?? "muted"]));
  });
  return card("Deployment", aside,
    h("div", status.rollout && rollout(status.rollout, status)),
    rows.length
      ? h("ul.shares", rows)
      : !status.rollout && empty("No device has a release yet", sentence(status.candidate ?? "a candidate ships once it passes the gate.")));
}

function actions(entry, status) {
  const { release, state } = entry;
  if (!entry.file_hash) return "";
  const save = button("Download", () => download(release).catch((error) => steer.toast(steer.explain(error))));
  const past = state === "superseded" || state === "rolled back";
  return h("div.actions",
    release === status.release && !status.pinned && steer.pin(release),
    past && steer.rollBack(entry, status),
    save);
}

function verdict({ state, reason, release, metrics, evidence }) {
  const basis = evidence && h("div.quiet", `Evidence: ${evidence}`);
  if (state === "held") return ["It passed the gate, and waits for approval", basis];
  if (reason || !release || state === "scoring") return [sentence(reason ?? ""), basis];
  if (evidence) return `It passed the gate: ${evidence}`;
  if (metrics.windows) return `Scored on ${plural(metrics.windows, "held-out window")}`;
  return Object.keys(metrics).length ? "It passed the gate" : "It has no scores";
}

export function view({ releases }, status) {
  const classes = releases.some(({ metrics }) => "accuracy" in metrics);
  const columns = [
    {
      title: "Release", kind: "lead",
      cell: (each) => [
        h("span.name", { title: each.file_hash && `SHA-256 ${each.file_hash}` }, each.release ? `Release ${each.release}` : "Candidate"),
        each.cohort && h("span.tag", h("bdi", each.cohort)),
        each.proposed && h("span.tag", h("bdi", each.proposed)),
        h("div.quiet.whole", `${each.revision > 1 ? `Revision ${each.revision} · ` : ""}Round ${count(each.round)} · `, when(each.created)),
      ],
    },
    { title: "State", kind: "corner", cell: ({ state }) => badge(state) },
    { title: "Gate", kind: "prose", cell: verdict },
    classes && { title: "Accuracy", kind: "number", cell: ({ metrics }) => ("accuracy" in metrics ? percent(metrics.accuracy) : NONE) },
    { title: "Loss", kind: "number", cell: ({ metrics }) => figure(metrics.loss) },
    { title: "Baseline loss", kind: "number minor", cell: ({ metrics }) => figure(metrics.baseline_loss) },
    { title: "Serving", kind: "number", cell: ({ release }) => count(status.serving[release] ?? null) },
    { title: "Actions", kind: "controls", header: h("span.unseen", "Actions"), cell: (each) => actions(each, status) },
  ];
  return [
    heading("Releases", "A candidate must win on the devices' held-out data, and then survive its canaries."),
    deployment(status, status.pinned && h("div.actions", badge("pinned", "warn"), steer.unpin(status.release))),
    card("History", "", releases.length
      ? table(columns.filter(Boolean), releases.toReversed(), ({ round, cohort, created }) => `${round} ${cohort} ${created}`)
      : empty("There is no candidate yet", "One is made every few rounds, and after the last.")),
  ];
}
