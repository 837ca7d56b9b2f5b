// Which jobs run, how each came to be as it is, and the files that an operator hands them.

import { read } from "./api.js";
import { h } from "./dom.js";
import { NONE, count, figure, sentence } from "./format.js";
import { badge, card, empty, facts, heading, table, when } from "./parts.js";
import { link } from "./route.js";
import * as steer from "./steer.js";

export const title = "Jobs";
export const load = () => read("jobs");

function settingsOf({ settings }) {
  const lines = Object.entries(settings).flatMap(([name, section]) =>
    section?.constructor === Object ? Object.entries(section).map(([key, value]) => [`${name}.${key}`, value]) : [[name, section]]);
  return facts(lines.filter(([, value]) => value !== null).map(([key, value]) => [key, h("bdi", JSON.stringify(value))]));
}

export function view({ jobs, retired, epsilon_spent }, status) {
  const all = [...jobs, ...retired], chosen = all.find(({ name }) => name === status.name);
  const columns = [
    { title: "Job", kind: "lead", cell: ({ name, task }) => [h("a.name", { href: link("", { job: name }) }, h("bdi", name)), h("div.quiet", task)] },
    { title: "State", kind: "corner", cell: (job) => (retired.includes(job) ? badge("retired") : job.done ? badge("done", "good") : badge("training")) },
    { title: "Revision", kind: "number", cell: ({ revision }) => count(revision) },
    { title: "Round", kind: "number", cell: ({ round }) => count(round) },
    { title: "Release", kind: "number", cell: ({ release }) => release ?? NONE },
    { title: "Devices", kind: "number", cell: ({ devices }) => count(devices) },
    epsilon_spent !== null && { title: "Epsilon", kind: "number", cell: (job) => figure(job.epsilon_spent) },
    {
      title: "Actions", kind: "controls", header: h("span.unseen", "Actions"),
      cell: (job) => !retired.includes(job) && h("div.actions", steer.propose(job.name), steer.label(job.name), steer.retire(job.name)),
    },
  ];
  const history = [
    { title: "Revision", kind: "lead", cell: ({ revision }) => h("span.name", `Revision ${revision}`) },
    { title: "Change", kind: "prose", cell: ({ text }) => h("bdi", sentence(text)) },
    { title: "Time", kind: "number", cell: ({ time }) => when(time) },
  ];
  const spent = epsilon_spent === null ? "" : ` Together they have spent an epsilon of ${figure(epsilon_spent)}.`;
  return [
    heading("Jobs", `They share each device's readings, connection and budget.${spent}`, steer.apply(), steer.rotate()),
    h("section.card", all.length ? table(columns.filter(Boolean), all, ({ name }) => name) : empty("There is no job", "Apply one.")),
    chosen && h("div.columns",
      card("History", h("bdi", chosen.name), chosen.history.length
        ? table(history, chosen.history.toReversed()) : empty("It has not been changed", "Each edit and revision shows here.")),
      card("Settings", h("bdi", chosen.name), h("details.inset", h("summary", "Every key"), settingsOf(chosen)))),
  ];
}
