// The operator's controls. Each asks first, says what will happen, and names the release that it
// means: the aggregator refuses it if the fleet has moved on meanwhile.

import { NO_ANSWER, Refusal, mayOperate, operate } from "./api.js";
import { h } from "./dom.js";
import { sentence } from "./format.js";
import { button, prose } from "./parts.js";
import { reload } from "./route.js";

const TOAST_MS = 6000;
let toastTimer;

export function toast(text) {
  const node = document.getElementById("toast");
  node.textContent = sentence(text);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (node.textContent = ""), TOAST_MS);
}

export const explain = (error) => (error instanceof Refusal ? sentence(error.message) : NO_ANSWER);

function advice({ status }) {
  if (status === 409) return "Nothing was changed.";
  return status < 500 ? "" : "The change may still happen. Once it answers, see the audit log before you try again.";
}

/** `option` is [field, label], for a box that may be ticked. `done` is what to say afterwards; without
 * it, the aggregator's own answer is shown until the dialog is closed. `file` labels a file to choose. */
function confirm({ operation, fields = {}, title, about, verb, done, kind = "primary", option, file }) {
  const dialog = document.getElementById("dialog");
  const fault = h("p.fault", { role: "alert" }), answer = h("div.answer", { role: "status" });
  const [cancel, submit] = [button("Cancel", () => dialog.close()), h(`button.${kind}`, verb)];

  // Once it is sent, it can't be taken back, so nothing may look as if it could.
  function setSent(sent) {
    cancel.disabled = submit.disabled = sent;
    dialog.oncancel = sent ? (event) => event.preventDefault() : null;
  }

  async function onsubmit(event) {
    event.preventDefault();
    const form = new FormData(event.target);
    setSent(true);
    try {
      const result = await operate(operation, form.has("option") ? { ...fields, [option[0]]: true } : fields, form.get("file"));
      if (done) {
        toast(done);
        if (fault.isConnected) dialog.close();
      } else {
        fault.textContent = "";
        answer.replaceChildren(...result.split("\n").map((line) => h("p", prose(line))));
        cancel.textContent = "Close";
        submit.hidden = !form.has("option");
      }
    } catch (error) {
      fault.textContent = `${explain(error)}. ${file && error.fix ? `${error.fix} ` : ""}${advice(error)}`;
      if (!dialog.open || !fault.isConnected) toast(fault.textContent);
    }
    if (fault.isConnected) {
      setSent(false);
      if (dialog.open) cancel.focus();
    }
    reload();
  }

  setSent(false);
  dialog.replaceChildren(h("form", { onsubmit },
    h("h2", { id: "dialog-title" }, title),
    h("p", about),
    file ? h("label.field", file, h("input", { type: "file", name: "file", required: true })) : "",
    option && h("label.tick", h("input", { type: "checkbox", name: "option" }), option[1]),
    fault,
    answer,
    h("div.actions", cancel, submit)));
  dialog.showModal();
}

let shownJob;
export const setJob = (name) => (shownJob = name);

const ofFleet = (label, question, kind) => mayOperate() && button(label, () => confirm({ verb: label, ...question }), kind);

/** It names the job too, as another may have become the first meanwhile. */
const control = (label, question, kind) => ofFleet(label, { ...question, fields: { job: shownJob, ...question.fields } }, kind);

export const pause = () => control("Pause training", {
  operation: "pause", title: "Pause training?", done: "Training is paused",
  about: "No new round opens. A round that is open ends as usual, and releases still go out.",
});

export const resume = () => control("Resume training", {
  operation: "resume", title: "Resume training?", done: "Training is no longer paused",
  about: "The next round opens as soon as it is due.",
}, "primary");

export const approve = (release) => control("Approve", {
  operation: "approve", fields: { release }, title: `Approve release ${release}?`,
  about: "It goes to the canaries in stages, and then to every device.", done: `Release ${release} is rolling out`,
}, "primary");

export function stop(release, live, held, pinned) {
  const after = pinned ? "Releases stay pinned." : "The next one waits for approval as usual.";
  return control(held ? "Turn down" : "Roll back", {
    operation: "rollback", fields: { release: live, live, shipping: release }, kind: "danger",
    title: held ? `Turn release ${release} down?` : `Roll release ${release} back?`,
    about: held ? `No device gets it. ${after}`
      : "It goes no further, and every device returns to the fleet's live release. No new release ships until you unpin.",
    done: `Release ${release} is ${held ? "turned down" : "withdrawn"}`,
  });
}

export function rollBack({ release, cohort, untried }, { release: live, cohorts, pinned }) {
  const older = !untried && release < (cohorts[cohort] ?? live);
  return control(older ? "Roll back to this" : "Make live", {
    operation: "rollback", fields: { release, live }, verb: older ? "Roll back" : "Make live",
    title: `Put ${cohort ? `the cohort ${cohort}` : "every device"} on release ${release}?`, kind: "danger",
    about: [
      untried && "It has never run, so it goes to the canaries first. ",
      pinned && live && `The pin moves here from release ${live}. `,
      "Training goes on, but no new release ships until you unpin this one.",
    ],
    option: !cohort && ["reset_training", "Also restart training from its weights"],
    done: `Release ${release} is ${untried ? "rolling out" : "live"}, and pinned`,
  });
}

export const pin = (live) => control("Pin", {
  operation: "pin", fields: { live }, title: `Pin release ${live}?`, done: `Release ${live} is pinned`,
  about: "No new release ships until you unpin it, and one that is on its way is withdrawn. Training goes on.",
});

export const unpin = (live) => control("Unpin", {
  operation: "unpin", fields: { live }, title: live ? `Unpin release ${live}?` : "Unpin?",
  about: "New releases may ship again.", done: "New releases may ship again",
});

export const revoke = (device) => ofFleet("Revoke", {
  operation: "revoke", fields: { device }, title: ["Revoke ", h("bdi", device), "?"], kind: "danger",
  about: "It leaves the fleet at once, and the token that it joined with lets no more devices in. This can't be undone.",
  done: `The device ${device} is revoked`,
});

export const forget = (device) => ofFleet("Forget", {
  operation: "forget", fields: { device }, title: ["Forget ", h("bdi", device), "?"], kind: "danger",
  about: "It is revoked, stops predicting, and erases its readings and models. Its uploads and records here are erased too. This can't be undone.",
});

export const apply = () => ofFleet("Apply a job", {
  operation: "apply", title: "Apply a job", verb: "Apply", file: "The job file",
  about: "It is added to the fleet, or revises the job of its name. A live release serves until a new one wins.",
  option: ["dry_run", "Only say what would change"],
}, "primary");

export const rotate = () => ofFleet("Rotate keys", {
  operation: "rotate", title: "Rotate the fleet's keys?", kind: "danger",
  about: "Each device takes the new keys when it next calls. Join tokens made so far let no more devices in.",
});

export const retire = (job) => control("Retire", {
  operation: "retire", fields: { job }, title: ["Retire ", h("bdi", job), "?"], kind: "danger", done: `The job ${job} is retired`,
  about: "Its devices stop serving it, and delete its model. Its releases and history are kept.",
});

export const propose = (job) => control("Propose a model", {
  operation: "propose", fields: { job }, title: ["Propose a model for ", h("bdi", job)], verb: "Propose", file: "The ONNX file",
  about: "It is checked for memory and time, and then goes through the gate and the canaries.",
});

export const label = (job) => control("Send labels", {
  operation: "label", fields: { job }, title: ["Send labels for ", h("bdi", job)], verb: "Send", file: "The export",
  about: "Each row has a device, a start, an end and a label. Each device gets its own ranges.",
});
