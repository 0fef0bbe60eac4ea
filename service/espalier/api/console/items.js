// How an item of any catalog is shown, and what can be done with one.

import { call } from "./api.js";
import { button, el, toast } from "./dom.js";
import { emit, may, state } from "./state.js";

const NAMES = ["title", "name", "product_name", "item_name", "description"];
const DETAILS = ["brand", "category", "price"];

const nameAttribute = () => NAMES.find((name) => state.attributes[name] === "text");

/** Three of any, and then those that the request names. */
function detailAttributes() {
  const others = Object.keys(state.attributes).filter((name) => name !== nameAttribute());
  const usual = [...new Set([...DETAILS.filter((name) => others.includes(name)), ...others])].slice(0, 3);
  return [...new Set([...usual, ...others.filter((name) => state.named.includes(name))])];
}

export async function fetchItem(id) {
  const { answer } = await call(`items/${encodeURIComponent(id)}`);
  return answer?.id === id ? answer : null; // A browser resolves an ID such as "..", and so asks for something else.
}

/** The attributes that a row shows. */
export const shownFields = () => [nameAttribute(), ...detailAttributes()].filter(Boolean);

export const nameOf = (item) => item.fields[nameAttribute()] || item.id;

/** What is sold: the variant that a page offers, or else the item itself. */
export const offerOf = (item) => item.variant_id ?? item.id;

/** Variants share their product's name, so what acts on one gives its ID too. */
export function labelOf(item) {
  const variant = item.variant_id ?? (item.parent && item.id);
  return variant && variant !== nameOf(item) ? `${nameOf(item)} (${variant})` : nameOf(item);
}

export const spelled = (value) => (Array.isArray(value) ? value.join(", ") : String(value ?? "—"));

export function describe(item, ...badges) {
  const details = detailAttributes()
    .filter((name) => (item.fields[name] ?? "") !== "")
    .map((name) => (state.attributes[name] === "text" ? "" : `${name} `) + spelled(item.fields[name]));
  const parts = [nameOf(item) !== item.id && item.id, ...details].filter(Boolean);
  const relation = item.variant_id ? ["On offer: ", item.variant_id] : item.parent && ["Variant of ", item.parent];
  return el(
    "div.item",
    {},
    el("div", {}, el("bdi.name", { title: nameOf(item) }, nameOf(item)), ...badges),
    el("p.muted.details", {}, parts.map((part) => el("bdi", { title: part }, part))),
    relation && el("span.muted.variant", { title: relation.join("") }, relation[0], el("bdi", {}, relation[1])),
  );
}

export function addButton(item) {
  return button("Add", `Add to history: ${labelOf(item)}`, `add ${item.id}`, () => {
    state.history.push(item);
    emit("picked");
  });
}

export function anchorButton(item) {
  return button("Anchor", `Anchor on: ${labelOf(item)}`, `anchor ${item.id}`, () => {
    if (!state.anchors.some(({ id }) => id === item.id)) state.anchors.push(item);
    emit("picked");
  });
}

export function stockButton(item, available) {
  const text = available ? "Mark sold out" : "Restock";
  const change = () => setStock(item, !available);
  return may("write") && button(text, `${text}: ${labelOf(item)}`, `stock ${offerOf(item)}`, change);
}

async function setStock(item, available) {
  const { answer, problem } = await call("items", { items: [{ id: offerOf(item), available }] });
  if (problem) return toast(problem.detail);
  state.written = answer.feed_position;
  emit("stock", { id: offerOf(item), available });
  toast(
    el("bdi.name", {}, labelOf(item)),
    el("span", {}, available ? "is back in stock." : "is sold out."),
    button("Undo", "Undo", "undo", () => setStock(item, !available)),
  );
}
