// The JSON API (docs/api.md), and the token. The token is kept for this tab alone.

import { here } from "./route.js";

export const NO_ANSWER = "The aggregator does not answer: it has stopped, or is out of reach";
const KEPT_ANSWERS = 20;
const PATIENCE_MS = 40000;
const UPLOAD_PATIENCE_MS = 600000;
const answers = new Map();
let role;

export const mayOperate = () => role === "operator";

export class Refusal extends Error {
  constructor(status, { error, fix }) {
    super(error);
    Object.assign(this, { status, fix });
  }
}

export const token = {
  get: () => sessionStorage.getItem("covey.token"),
  // A header can hold nothing else, and pasted text often ends in a line break.
  set: (text) => sessionStorage.setItem("covey.token", text.replace(/[^!-~]/g, "")),
  forget: () => sessionStorage.removeItem("covey.token"),
};

async function call(path, { headers = {}, ...options } = {}) {
  if (token.get()) headers.Authorization = `Bearer ${token.get()}`;
  const response = await fetch(path, { signal: AbortSignal.timeout(PATIENCE_MS), ...options, headers });
  role = response.headers.get("Covey-Role") ?? role;
  if (response.status === 401) token.forget();
  return response;
}

async function refusal(response) {
  const unexplained = { error: `the console answered ${response.status}`, fix: "" };
  return new Refusal(response.status, await response.json().catch(() => unexplained));
}

function ofJob(query = {}) {
  const { job } = here().query;
  return new URLSearchParams(job === undefined ? query : { job, ...query });
}

export async function read(name, query = {}) {
  const path = `api/${name}?${ofJob(query)}`;
  const known = answers.get(path);
  const response = await call(path, { headers: known ? { "If-None-Match": known.tag } : {} });
  if (response.status === 304) return known.document;
  if (!response.ok) throw await refusal(response);
  const document = await response.json();
  answers.delete(path);
  answers.set(path, { tag: response.headers.get("ETag"), document });
  if (answers.size > KEPT_ANSWERS) answers.delete(answers.keys().next().value);
  return document;
}

export const readHealth = async () => (await call("healthz")).json();

/** With a `file`, that is the body, and the fields are the query. */
export async function operate(name, fields, file) {
  const response = await (file
    ? call(`api/${name}?${new URLSearchParams({ ...fields, name: file.name })}`,
      { method: "POST", body: file, signal: AbortSignal.timeout(UPLOAD_PATIENCE_MS) })
    : call(`api/${name}`, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(fields) }));
  if (!response.ok) throw await refusal(response);
  return (await response.json()).result;
}

/** A plain link could not carry the token. */
export async function download(release) {
  const response = await call(`api/releases/${release}/model.onnx?${ofJob()}`);
  if (!response.ok) throw await refusal(response);
  const href = URL.createObjectURL(await response.blob());
  Object.assign(document.createElement("a"), { href, download: `release-${release}.onnx` }).click();
  setTimeout(() => URL.revokeObjectURL(href), PATIENCE_MS);
}
