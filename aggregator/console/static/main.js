// The frame around the pages, and the loop that keeps them current.
// A page exports `title`, `load(query)`, and `view(loaded, status, query)`.

import { NO_ANSWER, Refusal, mayOperate, read, readHealth, token } from "./api.js";
import * as audit from "./audit.js";
import * as cost from "./cost.js";
import * as device from "./device.js";
import * as devices from "./devices.js";
import { h, show } from "./dom.js";
import * as jobs from "./jobs.js";
import * as overview from "./overview.js";
import { badge, banner, heading } from "./parts.js";
import * as releases from "./releases.js";
import { here, link } from "./route.js";
import { setJob } from "./steer.js";

const PAGES = new Map(Object.entries({ "": overview, devices, device, releases, jobs, cost, audit }));
const POLL_MS = 1000;
const [top, main] = ["top", "page"].map((id) => document.getElementById(id));

let shown = null;
let fault = null;
let timer;
let turn = 0;

function switchTheme() {
  const root = document.documentElement;
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("covey.theme", (root.dataset.theme = dark ? "light" : "dark"));
}

function standing() {
  if (fault) return fault instanceof Refusal ? "" : badge("no contact", "bad");
  const { status, health } = shown;
  if (!health.connected) return badge(health.alive ? "no broker" : "stalled", "bad");
  if (status.health === "failing") return badge("failing", "bad");
  const doing = activity(status);
  return status.health === "ok" ? doing : [badge("warning", "warn"), " ", doing];
}

function activity(status) {
  if (status.done) return badge("done", "good");
  if (status.paused) return badge("paused", "warn");
  if (status.rounds && status.round >= status.rounds && !status.open_rounds.length) return badge("releasing", "info");
  return status.waiting ? badge("waiting", "calm") : badge("training", "info");
}

function header() {
  const { name } = here(), section = PAGES.get(name)?.section ?? name;
  const tabs = [...PAGES].filter(([, page]) => !page.section).map(([name, page]) =>
    h("a", { href: link(name), "aria-current": name === section && "page" }, page.title));
  return h("div.frame",
    h("button.skip", { type: "button", onclick: () => main.focus() }, "Skip to the page"),
    h("a.brand", { href: link("") }, h("img", { src: "static/icon.svg", alt: "", width: 26, height: 26 }), "Covey"),
    h("nav", { "aria-label": "Pages" }, tabs),
    h("div.actions", shown && !fault && !mayOperate() && badge("read-only", "muted"), h("span", { role: "status" }, standing()),
      h("button.theme", { type: "button", "aria-label": "Switch between light and dark", onclick: switchTheme },
        h("svg", { viewBox: "0 0 20 20", "aria-hidden": "true" },
          h("circle", { cx: 10, cy: 10, r: 7 }), h("path", { d: "M10 3a7 7 0 0 1 0 14Z" })))));
}

function banners(stale) {
  if (fault instanceof Refusal) return banner("bad", `${fault.message}. ${fault.fix}`);
  if (fault) return banner("bad", `${NO_ANSWER}.${stale ? "" : " This is the last that it said."}`);
  const { page, status, health } = shown;
  return [
    !health.alive && banner("bad", "The aggregator has been busy or stuck for over a minute. See its log."),
    health.alive && !health.connected && banner("bad", "The aggregator can't reach its broker. Its log says why."),
    status.jobs.length > 1 && h("nav.jobs", { "aria-label": "Jobs" }, status.jobs.map((job) =>
      h("a", { href: link(page.section ?? here().name, { job }), "aria-current": job === status.name && "true", "data-key": job }, h("bdi", job)))),
    page === overview && [
      status.alerts.map(({ severity, text }) => banner(severity === "failing" ? "bad" : "warn", text)),
      status.notes.filter((note) => !status.alerts.some(({ text }) => text.includes(note))).map((note) => banner("warn", note)),
    ],
  ];
}

function signIn() {
  const onsubmit = (event) => {
    event.preventDefault();
    token.set(new FormData(event.target).get("token"));
    refresh();
  };
  return h("form.card.sign-in", { onsubmit },
    h("h1", "Sign in"),
    h("label.field", "Console token",
      h("input", { type: "password", name: "token", required: true, autocomplete: "off", autofocus: true }),
      h("small", "It is in ", h("code", "console.token"), ", in the aggregator's state folder. ",
        h("code", "covey token --console"), " prints a link that signs in.")),
    h("p.fault", { role: "alert" }, fault.tried && "That is not the console's token."),
    h("button.primary", "Open the console"));
}

function draw() {
  const focused = main.contains(document.activeElement) ? document.activeElement : null;
  const around = focused?.closest("section[tabindex]");
  show(top, header());
  if (fault?.status === 401) return show(main, signIn());
  const page = PAGES.get(here().name) ?? overview, stale = fault && shown?.place !== location.hash;
  show(main, h("div.banners", { class: fault && "sticky" }, banners(stale)),
    stale ? heading(page.title, "This page can't be loaded now. It tries again by itself.") : shown?.page.view(shown.loaded, shown.status, shown.query));
  if (focused && !focused.isConnected) {
    // What had the focus is gone. Its card takes it, and not some other row's button.
    (around?.isConnected ? around : main).focus({ preventScroll: true });
  }
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++turn, began = performance.now(), tried = Boolean(token.get());
  const { name, query } = here(), place = location.hash, page = PAGES.get(name) ?? overview;
  const moved = shown && shown.page !== page;
  try {
    const [status, health, loaded] = await Promise.all([read("status", { devices: false }), readHealth(), page.load(query)]);
    if (mine !== turn) return;
    [shown, fault] = [{ page, place, query, status, health, loaded }, null];
    setJob(status.name);
    document.title = `${page.title} · ${status.name} · Covey`;
  } catch (error) {
    if (mine !== turn) return;
    fault = Object.assign(error, { tried });
  }
  // The next turn is set first, so that a page that fails to draw does not end the updates.
  if (fault?.status !== 401 && !document.hidden) {
    timer = setTimeout(refresh, Math.max(POLL_MS, Math.min(2 * (performance.now() - began), 5 * POLL_MS)));
  }
  if (moved && !fault) {
    main.replaceChildren();
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  draw();
}

function arrive() {
  document.getElementById("dialog").close();
  if (location.hash.startsWith("#token=")) {
    token.set(location.hash.slice("#token=".length));
    history.replaceState(null, "", link(""));
  }
  refresh();
}

if (localStorage.getItem("covey.theme")) document.documentElement.dataset.theme = localStorage.getItem("covey.theme");
addEventListener("hashchange", arrive);
addEventListener("reload", refresh);
addEventListener("redraw", () => queueMicrotask(draw));
document.addEventListener("visibilitychange", () => document.hidden || fault?.status === 401 || refresh());
arrive();
