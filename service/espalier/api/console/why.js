// Why an item is on the page, or is not.

import { call, paced } from "./api.js";
import { button, byId, el, facts, meter, note, openDialog, show } from "./dom.js";
import { fetchItem, labelOf, spelled, stockButton } from "./items.js";
import { addRule, asTrial, readRequest } from "./request.js";
import { emit, on } from "./state.js";

const REASONS = {
  unknown: "No item has this ID.",
  deleted: "It was deleted.",
  unavailable: "It is sold out.",
  pending: "It is new, and waits for the next version.",
  unplaced: "The model has no Semantic ID for it.",
  filtered: "It does not pass the filter.",
  unmatched: "It lacks a word of the query.",
  anchor: "It is an anchor.",
  not_bought: "The user has not bought it, or has returned it.",
  in_history: "It is in the history.",
  disliked: "The user disliked it.",
};

const PLANS = {
  beam: "The page's plan is beam: the search opens the best prefixes of Semantic IDs.",
  scan: "The page's plan is scan: the search goes through the eligible items.",
};

let subject;

const refresh = paced(async () => byId("why").open && explain(subject));

export const whyButton = (item) => button("Why?", `Why? ${labelOf(item)}`, `why ${item.id}`, () => ask(item.id));

function ask(id) {
  subject = id;
  show(byId("why-title"), id);
  show(byId("why-body"), el("p.muted", {}, "Asking…"));
  openDialog(byId("why"));
  refresh(true);
  emit("request"); // So that the page behind agrees with the answer.
}

async function explain(id) {
  const typed = readRequest();
  if (!typed) return show(byId("why-body"), note("The request has a fault. Mend it, and ask again.", "bad"));
  const request = asTrial(typed);
  const [told, { answer: page, problem }, item] = await Promise.all([
    call("explain", { ...request, item_id: id }),
    call("recommend", request),
    fetchItem(id),
  ]);
  const place = page?.items.findIndex((each) => each.id === (item?.parent ?? id));
  // A slot may offer another variant than the one that explain names.
  const variant = page?.items[place]?.variant_id ?? told.answer?.variant_id;
  const [product, offer, boost] = await Promise.all([
    item?.parent && fetchItem(item.parent),
    variant && !item?.parent && fetchItem(variant),
    told.answer?.eligible && place < 0 && leastBoost(item?.parent ?? id, told.answer, page, request),
  ]);
  if (id !== subject) return;
  if (told.problem ?? problem) return show(byId("why-body"), note((told.problem ?? problem).detail, "bad"));
  show(byId("why-title"), item ? labelOf(item) : id);
  show(
    byId("why-body"),
    told.answer.eligible ? verdict(told.answer, page, request, place, variant) : refusal(told.answer, item, product),
    boost && advice(boost),
    told.answer.sid.length > 0 && scoring(told.answer),
    el("p.muted", {}, PLANS[told.answer.plan]),
    offer && attributes(offer, "Variant on offer"),
    item && attributes(item, offer ? "Product" : "Attributes"),
  );
}

const boosted = ({ score, boost }) => (score ?? -Infinity) + Math.log(boost);

const boostInWords = (boost) => `boost ×${Number(boost.toPrecision(3))}`;

/** An item that is itself in stock is unavailable through its product or its variants. */
function refusal(told, item, product) {
  const reasons = { ...REASONS };
  if (item?.available) reasons.unavailable = item.parent ? "Its product is sold out." : "No variant of it is in stock.";
  if (item?.parent && !product) Object.assign(reasons, { unplaced: "Its product is not in the catalog.", unavailable: "" });
  return note(`Not eligible. ${told.reasons.map((reason) => reasons[reason] ?? reason).join(" ")}`, "bad");
}

function verdict(told, page, request, place, variant) {
  if (place < 0) {
    const offer = variant ? ` The variant on offer would be ${variant}.` : "";
    return note(`Eligible, but not shown. ${whyLeftOut(told, page, request)}${offer}`, "warn");
  }
  const { id, source } = page.items[place];
  const where = `at position ${place + 1}${source === "slot" ? ", in a slot" : ""}`;
  if (![id, variant].includes(told.item_id)) return note(`Eligible, but its product is shown ${where}, as ${variant}.`, "warn");
  return note(`Shown ${where}${variant ? `, as ${variant}` : ""}.`, "good");
}

function whyLeftOut(told, page, request) {
  const last = page.items.findLast((item) => item.source !== "slot");
  const gap = last ? boosted(last) - boosted(told) : NaN;
  if (told.score === null) return "The model gave it no score.";
  if (page.exhausted) return "A cap keeps it off the page.";
  if (!last) return "Slots take every position.";
  if (gap > 0) return `It scores ${gap.toPrecision(3)} below the last ranked item.`;
  if (request.caps) return page.certified ? "A cap keeps it off the page." : "A cap keeps it off, or the beam missed it.";
  return page.certified ? "It ties with the last ranked item." : "The beam missed it. An exact search would find it.";
}

/** Three digits, and above `factor` by more than the rounding in scores. */
function roundedUp(factor) {
  const unit = 10 ** (Math.floor(Math.log10(factor)) - 2);
  return Number((Math.ceil((1.001 * factor) / unit) * unit).toPrecision(3));
}

/**
 * The least further boost that puts the product `id` on the page, if any does. It must pass some item that is shown,
 * and caps and slots decide which. So the service is asked, halving those items, and only a tried boost is advised.
 */
async function leastBoost(id, told, page, request) {
  const passing = page.items.map((item) => Math.exp(boosted(item) - boosted(told)));
  const factors = passing.filter((factor) => factor >= 1 && factor < Infinity).map(roundedUp).sort((a, b) => a - b);
  const filter = `id = '${id.replaceAll("'", "''")}'`;
  let found;
  for (let [low, high] = [0, factors.length], trial = 0; low < high; trial = (low + high) >> 1) {
    const boost = { filter, factor: factors[trial] };
    const { answer, problem } = await call("recommend", { ...request, boosts: [...(request.boosts ?? []), boost] });
    if (problem) return { problem };
    const place = answer.items.findIndex((item) => item.id === id);
    if (place < 0) low = trial + 1;
    else [high, found] = [trial, { ...boost, place }];
  }
  return found ?? {};
}

function advice({ filter, factor, place, problem }) {
  if (problem) return el("p.muted", {}, `No boost could be tried: ${problem.detail}`);
  if (!factor) return el("p.muted", {}, "No boost was found that puts it on this page.");
  const add = button("Add this boost", "Add this boost", `boost ${filter} ${factor}`, () => {
    addRule("boosts", [filter, factor]);
    byId("why").close();
    emit("request");
  });
  return el("header", {}, el("p", {}, `A further boost of ×${factor} for this item would put it at position ${place + 1}.`), add);
}

/** A shelf scores the items that it lists, and lowers the model's scores of the rest so that they follow. */
function scoring(told) {
  const { level_scores: scores, score, boost } = told;
  if (!scores.length) return el("p", {}, `The shelf gives it a score of its own: ${score.toFixed(3)}`, boost === 1 ? "." : `, before its ${boostInWords(boost)}.`);
  const sum = scores.reduce((total, each) => total + each, 0);
  if (score === null || Math.abs(score - sum) < 1e-3) return levels(told);
  return [el("p", {}, `The shelf does not list it, so it follows by the model, with the score ${score.toFixed(3)}.`), levels({ ...told, score: sum })];
}

function levels({ sid, level_scores: scores, score, boost }) {
  const number = (value) => value?.toFixed(3) ?? "none";
  const line = (...cells) => el("tr", {}, cells.map((cell) => el("td", {}, cell)));
  const chance = (value) => [`${(100 * Math.exp(value ?? -Infinity)).toPrecision(3)}%`, meter(Math.exp(value ?? -Infinity))];
  return el(
    "table",
    {},
    el("thead", {}, el("tr", {}, ["Level", "Code", "Score", "Probability"].map((name) => el("th", {}, name)))),
    el("tbody", {}, sid.map((code, level) => line(level + 1, code, number(scores[level]), chance(scores[level])))),
    el("tfoot", {}, line("Item", boost === 1 ? "" : boostInWords(boost), number(score), chance(score))),
  );
}

function attributes(item, title) {
  const values = { id: item.id, ...(item.parent && { "variant of": item.parent }), ...item.fields };
  const pairs = Object.entries(values).map(([name, value]) => [name, spelled(value)]);
  const header = el("header", {}, el("h3", {}, title), stockButton(item, item.available));
  return el("section", {}, header, el("dl.facts", {}, facts(pairs)));
}

export function startWhy() {
  byId("ask").addEventListener("submit", (event) => {
    event.preventDefault();
    const id = byId("ask-id").value.trim();
    if (id) ask(id);
  });
  on("stock", () => refresh(true));
  for (const name of ["catalog", "stored"]) on(name, () => refresh());
}
