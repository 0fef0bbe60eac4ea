// Building the page. Strings only ever become text nodes, so nothing in a catalog can become markup.

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat().filter((child) => child || child === 0);

const SVG_TAGS = ["svg", "line", "polygon", "polyline", "circle", "text"];

/** `el("li.row", {title: "…"}, …children)`. Children that are false or null are left out. */
export function el(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.includes(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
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
  const before = [...node.querySelectorAll("[data-key]")];
  const place = before.indexOf(document.activeElement);
  node.replaceChildren(...fresh.childNodes);
  if (place < 0) return;
  const after = [...node.querySelectorAll("[data-key]")];
  const same = after.find((each) => each.dataset.key === before[place].dataset.key);
  (same ?? after[place] ?? after.at(-1) ?? node.closest("[tabindex]"))?.focus({ preventScroll: Boolean(same) });
}

export const badge = (text, tone = "") => el(`span.badge.${tone}`, {}, text);

export const note = (text, tone = "") => el(`p.note.${tone}`, {}, text);

export const facts = (pairs) =>
  pairs.map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", { dir: "auto" }, value)));

export const field = (label, width, input) => el(`label.field.${width}`, {}, label, input);

/** Give a select new options, as [value, text]. What was chosen stays, even if it is no longer offered. */
export function offer(select, options, chosen = select.value) {
  const all = !chosen || options.some(([value]) => value === chosen) ? options : [...options, [chosen, chosen]];
  show(select, all.map(([value, text]) => el("option", { value }, text)));
  if (chosen) select.value = chosen;
  return select;
}

/** The parts of a table, or none if it has no rows. The first `labels` columns name a row. */
export function table(caption, headings, rows, labels = 1) {
  const heading = (text, column) => el(column < labels ? "th.label" : "th", { scope: "col" }, text);
  const cell = (content, column) => (column < labels ? el("th.label", { scope: "row" }, content) : el("td", {}, content));
  if (!rows.length) return [];
  return [
    caption && el("caption", {}, caption),
    el("thead", {}, el("tr", {}, headings.map(heading))),
    el("tbody", {}, rows.map((cells) => el("tr", {}, cells.map(cell)))),
  ];
}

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

/** All outside a modal dialog is covered and inert, so toasts show inside it while it is open. */
export function openDialog(dialog) {
  dialog.append(byId("toast"));
  dialog.showModal();
  dialog.addEventListener("close", () => dialog.open || document.body.append(byId("toast")), { once: true });
}

export function confirmed(question, detail, verb) {
  const dialog = byId("confirm");
  show(byId("confirm-title"), question);
  show(byId("confirm-detail"), detail);
  show(byId("confirm-yes"), verb);
  dialog.returnValue = "no";
  openDialog(dialog);
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

export function debounced(action, ms = 150) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(action, ms);
  };
}

export const count = (number) => number.toLocaleString("en");

export const money = (value) => value.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });

const MINUTE = { day: "numeric", month: "short", hour: "2-digit", minute: "2-digit" };

export const when = (time, more = {}) => new Date(time).toLocaleString("en-GB", { ...MINUTE, ...more });

export const milliseconds = (ms) => `${ms.toFixed(ms < 10 ? 2 : ms < 100 ? 1 : 0)} ms`;
