// Building the page. Strings only ever become text nodes, so nothing in a catalog can become markup.

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat().filter((child) => child || child === 0);

/** `el("li.row", {title: "…"}, …children)`. Children that are false or null are left out. */
export function el(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...present(children));
  return node;
}

/** `key` names the button across redraws, so that it keeps the focus. */
export function button(text, label, key, action) {
  const node = el("button", { type: "button", "aria-label": label, "data-key": key }, text);
  node.addEventListener("click", action);
  return node;
}

/** Replace a node's children, unless they are the same. The focus stays, or moves to what took its place. */
export function show(node, ...children) {
  const fresh = el("div", {}, ...children);
  if (fresh.innerHTML === node.innerHTML) return;
  const before = [...node.querySelectorAll("button")];
  const place = before.indexOf(document.activeElement);
  node.replaceChildren(...fresh.childNodes);
  if (place < 0) return;
  const after = [...node.querySelectorAll("button")];
  const same = after.find((each) => each.dataset.key === before[place].dataset.key);
  (same ?? after[place] ?? after.at(-1) ?? node.closest("[tabindex]"))?.focus();
}

export const badge = (text, tone = "") => el(`span.badge.${tone}`, {}, text);

export const note = (text, tone = "") => el(`p.note.${tone}`, {}, text);

export const facts = (pairs) =>
  pairs.map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", { dir: "auto" }, value)));

export function meter(share) {
  const fill = el("span");
  fill.style.width = `${(100 * share).toFixed(1)}%`;
  return el("span.meter", { "aria-hidden": true }, fill);
}

let toastTimer;

export function toast(...children) {
  clearTimeout(toastTimer);
  byId("toast").replaceChildren(el("div", {}, ...children));
  toastTimer = setTimeout(() => byId("toast").replaceChildren(), 12_000);
}

export function debounced(action, ms = 150) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, ms);
  };
}

export const count = (number) => number.toLocaleString("en");

export const milliseconds = (ms) => `${ms.toFixed(ms < 10 ? 2 : ms < 100 ? 1 : 0)} ms`;
