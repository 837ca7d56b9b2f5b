// Who steered the fleet, and what came of it.

import { read } from "./api.js";
import { h } from "./dom.js";
import { capital, date } from "./format.js";
import { badge, empty, heading, pager, prose, table } from "./parts.js";
import { amend } from "./route.js";

const ROWS = 50;

const COLUMNS = [
  { title: "Operation", kind: "lead", cell: ({ operation }) => h("span.name", capital(operation)) },
  { title: "Outcome", kind: "corner", cell: ({ refused }) => (refused ? badge("refused", "bad") : badge("done", "good")) },
  { title: "Result", kind: "prose", cell: ({ result }) => prose(result) },
  { title: "Job", cell: ({ job }) => h("bdi", job ?? "") },
  { title: "By", cell: ({ by }) => by },
  { title: "Time", kind: "number", cell: ({ time }) => h("time", { datetime: time }, date(time)) },
];

export const title = "Audit";
export const load = () => read("audit");

export function view({ audit }, status, query) {
  const offset = Math.max(0, Number.parseInt(query.offset) || 0);
  return [
    heading("Audit log", "Each change: made here, on the command line, in a job file, or by a job that follows its plant."),
    h("section.card", audit.length
      ? [table(COLUMNS, audit.toReversed().slice(offset, offset + ROWS)), pager(offset, ROWS, audit.length, (offset) => amend({ offset }))]
      : empty("Nobody has steered this fleet yet", "Approvals, rollbacks, pins, pauses, revocations, tokens and edits show here.")),
  ];
}
