// The operator's controls. Each asks first, says what will happen, and names the release that it
// means: the aggregator refuses it if the fleet has moved on meanwhile.

import { NO_ANSWER, Refusal, mayOperate, operate } from "./api.js";
import { h } from "./dom.js";
import { sentence } from "./format.js";
import { button } from "./parts.js";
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

/** `option` is [field, label], for a box that may be ticked. `done` is what to say afterwards. */
function confirm({ operation, fields = {}, title, about, verb, done, kind = "primary", option }) {
  const dialog = document.getElementById("dialog");
  const fault = h("p.fault", { role: "alert" });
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
      await operate(operation, form.has("option") ? { ...fields, [option[0]]: true } : fields);
      toast(done);
      if (fault.isConnected) dialog.close();
    } catch (error) {
      fault.textContent = `${explain(error)}. ${advice(error)}`;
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
    option && h("label.tick", h("input", { type: "checkbox", name: "option" }), option[1]),
    fault,
    h("div.actions", cancel, submit)));
  dialog.showModal();
}

const control = (label, question, kind) =>
  mayOperate() && button(label, () => confirm({ verb: label, ...question }), kind);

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

export const revoke = (device) => control("Revoke", {
  operation: "revoke", fields: { device }, title: ["Revoke ", h("bdi", device), "?"], kind: "danger",
  about: "It leaves the fleet at once, and the token that it joined with lets no more devices in. This can't be undone.",
  done: `The device ${device} is revoked`,
});
