// Builds elements, and updates the page in place. A string only ever becomes a text node.

const SVG = new Set(["svg", "g", "path", "line", "rect", "circle", "text"]);
const EVENTS = [
  "onclick", "oninput", "onchange", "onsubmit", "onkeydown",
  "onpointermove", "onpointerleave", "onblur",
];

const isShown = (child) => child !== null && child !== undefined && child !== false && child !== "";

/** h("a.button", {href}, "text", [more]). The attributes may be left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (EVENTS.includes(name)) node[name] = value;
    else if (isShown(value)) node.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) node.classList.add(...classes);
  node.append(...rest.flat(Infinity).filter(isShown));
  return node;
}

/** Changes only what differs, so that a live update keeps the focus, the selection and typing. */
export function show(parent, ...children) {
  patchChildren(parent, h("div", children));
}

const kindOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

// An element with a `data-key` is only ever reused for the same key, so the focus stays with its row.
function patchChildren(old, fresh) {
  const spare = Map.groupBy(old.childNodes, kindOf);
  const wanted = [...fresh.childNodes].map((node) => {
    const there = spare.get(kindOf(node))?.shift();
    if (there) patch(there, node);
    return there ?? node;
  });
  for (const nodes of spare.values()) nodes.forEach((node) => node.remove());
  wanted.forEach((node, index) => {
    // Moving an element takes the focus from it, so the others move around that one.
    if (node.contains(document.activeElement)) while (old.childNodes[index] !== node) old.append(old.childNodes[index]);
    else if (old.childNodes[index] !== node) old.insertBefore(node, old.childNodes[index] ?? null);
  });
}

function patch(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  const value = fresh.value;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of EVENTS) old[name] = fresh[name];
  patchChildren(old, fresh);
  if (old.matches("input, select") && old !== document.activeElement) old.value = value;
}
