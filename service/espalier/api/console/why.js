// Why an item is on the page, or is not.

import { call, latestOnly } from "./api.js";
import { button, byId, el, facts, meter, note, show } from "./dom.js";
import { nameOf, spelled, stockButton } from "./items.js";
import { readRequest } from "./request.js";
import { on, state } from "./state.js";

const REASONS = {
  unknown: "No item has this ID.",
  deleted: "It was deleted.",
  unavailable: "It is sold out.",
  pending: "It is new, and waits for the next version.",
  unplaced: "The model has no Semantic ID for it.",
  filtered: "It does not pass the filter.",
  in_history: "It is in the history.",
};

const fetchExplanation = latestOnly();
let subject;

export const whyButton = (item) => button("Why?", `Why? ${nameOf(item)}`, `why ${item.id}`, () => ask(item.id));

async function ask(id) {
  subject = id;
  show(byId("why-title"), id);
  show(byId("why-body"), el("p.muted", {}, "Asking…"));
  byId("why").showModal();
  await explain(id);
}

async function explain(id) {
  const typed = readRequest();
  if (!typed) return show(byId("why-body"), note("The request has a fault. Mend it, and ask again.", "bad"));
  const request = { ...typed, min_feed_position: state.written };
  const [told, { answer: page, problem }, { answer: item }] = await Promise.all([
    fetchExplanation("explain", { ...request, item_id: id }),
    call("recommend", request),
    call(`items/${encodeURIComponent(id)}`),
  ]);
  if (!told || id !== subject) return;
  if (told.problem ?? problem) return show(byId("why-body"), note((told.problem ?? problem).detail, "bad"));
  const known = item?.id === id; // A browser resolves an ID such as "..", and so asks for something else.
  show(byId("why-title"), known ? nameOf(item) : id);
  show(
    byId("why-body"),
    verdict(told.answer, page, request),
    told.answer.sid.length > 0 && levels(told.answer),
    known && attributes(item),
  );
}

const boosted = ({ score, boost }) => (score ?? -Infinity) + Math.log(boost);

function verdict(told, page, request) {
  if (!told.eligible) {
    return note(`Not eligible. ${told.reasons.map((reason) => REASONS[reason] ?? reason).join(" ")}`, "bad");
  }
  const place = page.items.findIndex((item) => item.id === told.item_id);
  if (place >= 0) {
    const how = page.items[place].source === "slot" ? ", in a slot" : "";
    return note(`Shown at position ${place + 1}${how}.`, "good");
  }
  return note(`Eligible, but not shown. ${whyLeftOut(told, page, request)}`, "warn");
}

function whyLeftOut(told, page, request) {
  const last = page.items.findLast((item) => item.source !== "slot");
  const gap = last ? boosted(last) - boosted(told) : NaN;
  if (told.score === null) return "The model gave it no score.";
  if (page.exhausted) return "A cap keeps it off the page.";
  if (!last) return "Slots take every position.";
  if (gap > 0) return `It scores ${gap.toPrecision(3)} below the last ranked item. A boost of over ×${factor(gap)} would pass that.`;
  if (request.caps) return page.certified ? "A cap keeps it off the page." : "A cap keeps it off, or the beam missed it.";
  return page.certified ? "It ties with the last ranked item." : "The beam missed it. An exact search would find it.";
}

const factor = (gap) => Number(Math.exp(gap).toPrecision(3)).toLocaleString("en");

function levels({ sid, level_scores: scores, score, boost }) {
  const number = (value) => value?.toFixed(3) ?? "none";
  const line = (...cells) => el("tr", {}, cells.map((cell) => el("td", {}, cell)));
  const chance = (value) => [`${(100 * Math.exp(value ?? -Infinity)).toPrecision(3)}%`, meter(Math.exp(value ?? -Infinity))];
  return el(
    "table",
    {},
    el("thead", {}, el("tr", {}, ["Level", "Code", "Score", "Probability"].map((name) => el("th", {}, name)))),
    el("tbody", {}, sid.map((code, level) => line(level + 1, code, number(scores[level]), chance(scores[level])))),
    el("tfoot", {}, line("Item", boost === 1 ? "" : `boost ×${Number(boost.toPrecision(3))}`, number(score), chance(score))),
  );
}

function attributes(item) {
  const pairs = Object.entries({ id: item.id, ...item.fields }).map(([name, value]) => [name, spelled(value)]);
  const header = el("header", {}, el("h3", {}, "Attributes"), stockButton(item, item.available));
  return el("section", {}, header, el("dl.facts", {}, facts(pairs)));
}

export function startWhy() {
  byId("ask").addEventListener("submit", (event) => {
    event.preventDefault();
    ask(byId("ask-id").value);
  });
  on("stock", () => byId("why").open && explain(subject));
}
