// The catalog panel. Its list is one stop for Tab, and arrows move within it.

import { paced, poll } from "./api.js";
import { badge, byId, debounced, el, show } from "./dom.js";
import { addButton, anchorButton, describe } from "./items.js";
import { on, state } from "./state.js";
import { whyButton } from "./why.js";

const STEP = 30;
const MOST_AT_ONCE = 4 * STEP;
const SEARCH_SECONDS = 60;

let wanted = { q: "", rows: STEP };
let drawn = wanted; // What `found` is the answer to.
let found = [];
let current = 0; // The row that Tab stops at.

/** It reads all the rows again, so the same call serves a search, "Show more" and a change to the catalog. */
const load = paced(async () => {
  const [asked, items] = [wanted, []];
  let cursor, problem;
  do {
    const limit = Math.min(MOST_AT_ONCE, asked.rows - items.length);
    const result = await poll(`items?${new URLSearchParams({ q: asked.q, limit, ...(cursor && { cursor }) })}`, SEARCH_SECONDS);
    if (asked !== wanted) return;
    items.push(...(result.answer?.items ?? []));
    [cursor, problem] = [result.answer?.next_cursor, result.problem];
  } while (cursor && items.length < asked.rows);
  const [before, firstNew] = [drawn, found.length];
  [drawn, found] = [asked, items];
  if (asked.q !== before.q) byId("found-area").scrollTop = current = 0;
  draw();
  if (asked.q === before.q && asked.rows > before.rows) byId("found").children[firstNew]?.querySelector("button").focus();
  byId("more").hidden = !cursor;
  show(byId("catalog-note"), problem?.detail ?? (!found.length && "No item matches."));
});

function want(q, rows) {
  wanted = { q, rows };
  load(true);
}

function draw() {
  current = Math.max(0, Math.min(current, found.length - 1));
  show(byId("found"), markStop(found.map(row)));
}

function row(item) {
  const marks = [!item.available && badge("sold out", "bad"), item.state !== "indexed" && badge(item.state, "warn")];
  const actions = [state.anchored && anchorButton(item), addButton(item), whyButton(item)];
  return el("li", {}, describe(item, ...marks), el("div.actions", {}, actions));
}

function markStop(rows) {
  for (const [place, each] of rows.entries()) {
    for (const button of each.querySelectorAll("button")) button.tabIndex = place === current ? 0 : -1;
  }
  return rows;
}

function moveStop({ target }) {
  const rows = [...byId("found").children];
  current = rows.indexOf(target.closest("li"));
  markStop(rows);
}

function moveFocus(event) {
  const place = { ArrowUp: current - 1, ArrowDown: current + 1, Home: 0, End: found.length - 1 }[event.key];
  if (place === undefined) return;
  event.preventDefault();
  const column = [...event.target.parentElement.children].indexOf(event.target);
  byId("found").children[place]?.querySelectorAll("button")[column].focus();
}

export function startCatalog() {
  byId("search").addEventListener("input", debounced(() => want(byId("search").value, STEP)));
  byId("more").addEventListener("click", () => want(drawn.q, drawn.rows + STEP));
  byId("found").addEventListener("focusin", moveStop);
  byId("found").addEventListener("keydown", moveFocus);
  on("attributes", () => load(true));
  on("catalog", () => load());
  for (const name of ["named", "request"]) on(name, draw);
  on("stock", ({ id, available }) => {
    found = found.map((item) => (item.id === id ? { ...item, available } : item));
    draw();
  });
}
