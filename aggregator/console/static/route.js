// Where the visitor is. It is all in the address, so each view can be linked to and gone back to.

export function here() {
  const [, name, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { name, query: Object.fromEntries(new URLSearchParams(query)) };
}

/** A link stays with the job that is shown, unless it names another. */
export function link(name, query = {}) {
  const given = Object.entries({ job: here().query.job, ...query }).filter(([, value]) => value !== undefined && value !== "");
  return `#/${name}${given.length ? `?${new URLSearchParams(given)}` : ""}`;
}

/** Changes the query, with no new step in the browser's history. */
export function amend(changes) {
  const { name, query } = here();
  location.replace(link(name, { ...query, ...changes }));
}

/** Draw the page again from what is loaded; or load it again first. */
export const redraw = () => dispatchEvent(new Event("redraw"));
export const reload = () => dispatchEvent(new Event("reload"));
