// How an item of any catalog is shown, and what can be done with one.

import { call } from "./api.js";
import { button, el, toast } from "./dom.js";
import { emit, may, state } from "./state.js";

const NAMES = ["title", "name", "product_name", "item_name", "description"];
const DETAILS = ["brand", "category", "price"];

const nameAttribute = () => NAMES.find((name) => state.attributes[name] === "text");

function detailAttributes() {
  const others = Object.keys(state.attributes).filter((name) => name !== nameAttribute());
  return [...new Set([...DETAILS.filter((name) => others.includes(name)), ...others])].slice(0, 3);
}

/** The attributes that a row shows. */
export const shownFields = () => [nameAttribute(), ...detailAttributes()].filter(Boolean);

export const nameOf = (item) => item.fields[nameAttribute()] || item.id;

export const spelled = (value) => (Array.isArray(value) ? value.join(", ") : String(value ?? "—"));

export function describe(item, ...badges) {
  const details = detailAttributes()
    .filter((name) => (item.fields[name] ?? "") !== "")
    .map((name) => (state.attributes[name] === "text" ? "" : `${name} `) + spelled(item.fields[name]));
  const line = [nameOf(item) !== item.id && item.id, ...details].filter(Boolean).join(" · ");
  return el(
    "div.item",
    {},
    el("div", {}, el("bdi.name", { title: nameOf(item) }, nameOf(item)), ...badges),
    el("bdi.muted", { title: line }, line),
  );
}

export function addButton(item) {
  return button("Add", `Add to history: ${nameOf(item)}`, `add ${item.id}`, () => {
    state.history.push(item);
    emit("history");
  });
}

export function stockButton(item, available) {
  const text = available ? "Mark sold out" : "Restock";
  const change = () => setStock(item, !available);
  return may("write") && button(text, `${text}: ${nameOf(item)}`, `stock ${item.id}`, change);
}

async function setStock(item, available) {
  const { answer, problem } = await call("items", { items: [{ id: item.id, available }] });
  if (problem) return toast(problem.detail);
  state.written = answer.feed_position;
  emit("stock", { id: item.id, available });
  toast(
    el("bdi.name", {}, nameOf(item)),
    el("span", {}, available ? "is back in stock." : "is sold out."),
    button("Undo", "Undo", "undo", () => setStock(item, !available)),
  );
}
