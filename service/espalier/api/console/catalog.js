// The catalog panel.

import { latestOnly } from "./api.js";
import { badge, byId, debounced, el, show } from "./dom.js";
import { addButton, describe } from "./items.js";
import { on } from "./state.js";
import { whyButton } from "./why.js";

const fetchItems = latestOnly();
let found = [];
let cursor = null;

async function search(more = false) {
  const query = new URLSearchParams({ q: byId("search").value, limit: 30, ...(more && { cursor }) });
  if (!more) byId("more").hidden = true;
  const result = await fetchItems(`items?${query}`);
  if (!result) return;
  const kept = more ? found : [];
  found = [...kept, ...(result.answer?.items ?? [])];
  cursor = result.answer?.next_cursor;
  draw();
  if (more) byId("found").children[kept.length]?.querySelector("button").focus();
  byId("more").hidden = !cursor;
  show(byId("catalog-note"), result.problem?.detail ?? (!found.length && "No item matches."));
}

function draw() {
  show(byId("found"), found.map(row));
}

function row(item) {
  const marks = [!item.available && badge("sold out", "bad"), item.state !== "indexed" && badge(item.state, "warn")];
  return el("li", {}, describe(item, ...marks), el("div.actions", {}, addButton(item), whyButton(item)));
}

export function startCatalog() {
  const searchSoon = debounced(search);
  byId("search").addEventListener("input", searchSoon);
  byId("more").addEventListener("click", () => search(true));
  on("attributes", searchSoon);
  on("stock", ({ id, available }) => {
    found = found.map((item) => (item.id === id ? { ...item, available } : item));
    draw();
  });
}
