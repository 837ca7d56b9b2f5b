// The operator's controls. Each asks first, and says what will happen.

import { operate } from "./api.js";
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

/** `option` is [field, label], for a box that may be ticked. */
function confirm({ operation, fields = {}, title, about, verb, kind = "primary", option }) {
  const dialog = document.getElementById("dialog");
  const fault = h("p.fault", { role: "alert" });
  const submit = h(`button.${kind}`, verb);

  async function onsubmit(event) {
    event.preventDefault();
    const form = new FormData(event.target);
    submit.disabled = true;
    try {
      toast(await operate(operation, form.has("option") ? { ...fields, [option[0]]: true } : fields));
      dialog.close();
    } catch (error) {
      const advice = error.status === 401 ? "" : (error.fix ?? "See the audit log before you try again.");
      fault.textContent = `${sentence(error.message)}. ${advice}`;
      submit.disabled = false;
      submit.focus();
    }
    reload();
  }

  dialog.replaceChildren(h("form", { onsubmit },
    h("h2", { id: "dialog-title" }, title),
    h("p", about),
    option && h("label.tick", h("input", { type: "checkbox", name: "option" }), option[1]),
    fault,
    h("div.actions", button("Cancel", () => dialog.close()), submit)));
  dialog.showModal();
}

const control = (label, question, kind) => button(label, () => confirm({ verb: label, ...question }), kind);

export const pause = () => control("Pause training", {
  operation: "pause", title: "Pause training?",
  about: "No new round opens. A round that is open ends as usual, and releases still go out.",
});

export const resume = () => control("Resume training", {
  operation: "resume", title: "Resume training?", about: "The next round opens as soon as it is due.",
}, "primary");

export const approve = (release) => control("Approve", {
  operation: "approve", title: `Approve release ${release}?`,
  about: "It goes to the canaries in stages, and then to every device.",
}, "primary");

// It names the release to stay on, in case the rollout ends while the question is open.
export const stop = (release, live, held) => control("Roll back", {
  operation: "rollback", fields: { release: live }, title: `Roll release ${release} back?`, kind: "danger",
  about: held ? "It is turned down, and the next one waits for approval as usual."
    : "It goes no further, and every device returns to the fleet's live release. No new release ships until you unpin.",
});

export const rollBack = (release, cohort, older) => control(older ? "Roll back to this" : "Make live", {
  operation: "rollback", fields: { release }, verb: older ? "Roll back" : "Make live",
  title: `Put ${cohort ? `the cohort ${cohort}` : "every device"} on release ${release}?`, kind: "danger",
  about: "Training goes on, but no new release ships until you unpin this one.",
  option: !cohort && ["reset_training", "Also restart training from its weights"],
});

export const pin = () => control("Pin", {
  operation: "pin", title: "Pin the live release?",
  about: "No new release ships until you unpin it, and one that is on its way is withdrawn. Training goes on.",
});

export const unpin = () => control("Unpin", {
  operation: "unpin", title: "Unpin the release?", about: "New releases may ship again.",
});

export const revoke = (device) => control("Revoke", {
  operation: "revoke", fields: { device }, title: ["Revoke ", h("bdi", device), "?"], kind: "danger",
  about: "It leaves the fleet at once, and the token that it joined with lets no more devices in. This can't be undone.",
});
