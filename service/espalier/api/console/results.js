// The recommendations, their proof and their timings.

import { hasKey, latestOnly } from "./api.js";
import { badge, byId, el, facts, meter, milliseconds, note, show, toast } from "./dom.js";
import { describe, stockButton } from "./items.js";
import { asTrial, clearFault, invalidInput, readRequest, showFault } from "./request.js";
import { emit, on, state } from "./state.js";
import { whyButton } from "./why.js";

const LEAVING_MS = 450;
const STAGES = ["queue", "filter", "model", "search"];
const NOTICES = { history_unavailable: "The stored history could not be read, so only the one above counts." };

const fetchPage = latestOnly();
let shown; // The page that is drawn.

async function refresh() {
  const request = readRequest();
  byId("results").classList.add("pending");
  if (!request) return;
  emit("named");
  const result = await fetchPage("recommend", asTrial(request));
  if (!result || invalidInput()) return; // An input may be invalid by now.
  const { answer: page, problem, timing } = result;
  show(byId("curl"), asCurl(request));
  if (problem) {
    const marked = showFault(problem);
    shown = undefined;
    if (!marked) clearFault();
    show(byId("results-notes"), !marked && note(problem.detail, "bad"));
    return;
  }
  clearFault();
  byId("results").classList.remove("pending");
  drawTimings(timing ?? "");
  drawPage((shown = page), request);
}

function drawPage(page, request) {
  const best = Math.max(...page.items.map((item) => item.score ?? -Infinity));
  show(byId("page"), page.items.map((item) => row(item, best, request)));
  show(byId("verdict"), proof(page), badge(`version ${page.version}`));
  const short = page.items.length ? `Only ${page.items.length} of ${request.k} places can be filled.` : "No item is eligible.";
  show(
    byId("results-notes"),
    page.exhausted && note(short),
    page.items.length > 0 && slotNotices(page, request).map((text) => note(text, "warn")),
    page.notices.map((notice) => note(NOTICES[notice] ?? notice.replace(/^did_you_mean: (.*)/s, "Did you mean $1?"), "warn")),
    page.unknown_ids.length > 0 && note(`Unknown IDs: ${page.unknown_ids.slice(0, 10).join(", ")}`, "warn"),
  );
}

function slotNotices({ items }, { slots = [], k }) {
  const positions = [...new Set(slots.flatMap((slot) => slot.positions))];
  const beyond = positions.filter((position) => position > k);
  // Gaps close up, so only the count is certain. An item with no score is marked as a fallback, even in a slot.
  const wanted = positions.length - beyond.length;
  const missing = wanted - items.filter((item) => item.source !== "model").length;
  return [
    missing > 0 && `${missing} of ${wanted} slots could not be filled: no more eligible items pass their filter and the caps.`,
    beyond.length > 0 && `The page has ${k} positions, so there is no slot at ${beyond.join(", ")}.`,
  ].filter(Boolean);
}

function proof({ certified, score_tolerance: tolerance }) {
  const node = certified
    ? badge(tolerance ? `Certified within ${tolerance.toPrecision(2)}` : "Certified", "good")
    : badge("Not certified", "warn");
  node.title = certified ? "Scoring every item would give this same page." : "A better item may lie outside the beam.";
  return node;
}

function row(item, best, { shelf }) {
  const scored = item.score !== null;
  return el(
    "li",
    { "data-id": item.id },
    describe(
      item,
      item.source !== "model" && badge(item.source, item.source === "slot" ? "accent" : "warn"),
      item.boost !== 1 && badge(`×${Number(item.boost.toPrecision(3))}`, "good"),
    ),
    el(
      "div.score",
      { title: `${shelf ? "The shelf's score" : "The model's log-probability"}, before boosts` },
      scored ? item.score.toFixed(2) : "no score",
      meter(scored ? Math.exp(item.score - best) : 0),
    ),
    el("div.actions", {}, whyButton(item), stockButton(item, true)),
  );
}

/** From a Server-Timing header. What no stage covers is parsing, the stored history and the hand-overs. */
function drawTimings(header) {
  const spent = Object.fromEntries([...header.matchAll(/(\w+);dur=([\d.]+)/g)].map(([, name, ms]) => [name, +ms]));
  const total = spent.total ?? 0;
  const stages = STAGES.map((name) => [name, spent[name] ?? 0]);
  stages.push(["other", Math.max(0, stages.reduce((left, [, ms]) => left - ms, total))]);
  show(byId("total"), milliseconds(total));
  show(byId("stages"), facts(stages.map(([name, ms]) => [name, milliseconds(ms)])));
  const parts = stages.map(([, ms]) => {
    const part = el("span");
    part.style.flexGrow = (1000 * ms) / total;
    return part;
  });
  show(byId("stage-bar"), parts);
}

function asCurl(request) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = hasKey() ? ' -H "Authorization: Bearer $ESPALIER_KEY"' : "";
  return `curl ${quoted(new URL("v1/recommend", location).href)}${key} -d ${quoted(JSON.stringify(request))}`;
}

async function copyCurl() {
  getSelection().selectAllChildren(byId("curl"));
  try {
    await navigator.clipboard.writeText(byId("curl").textContent);
    toast("Copied.");
  } catch {
    toast("Selected. Copy it with Ctrl+C or ⌘C."); // Over plain HTTP, only localhost is given the clipboard.
  }
}

export function startResults() {
  for (const name of ["request", "picked", "attributes", "catalog", "stored"]) on(name, refresh);
  on("poll", () => shown?.notices.includes("history_unavailable") && !state.storeDown && refresh());
  byId("again").addEventListener("click", refresh);
  byId("copy").addEventListener("click", copyCurl);
  on("stock", ({ id, available }) => {
    const leaving = !available && [...byId("page").children].find((each) => each.dataset.id === id);
    if (leaving) leaving.classList.add("leaving");
    setTimeout(refresh, leaving ? LEAVING_MS : 0);
  });
}
