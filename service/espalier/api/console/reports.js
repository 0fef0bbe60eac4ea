// Pages, and the clicks, purchases and value credited to them.

import { OWN_PLACEMENT, paced, poll, QUERY_SECONDS } from "./api.js";
import { badge, byId, count, el, money, note, show, table } from "./dom.js";
import { on } from "./state.js";
import { isSimulated, isVisible, simulatedNote } from "./views.js";

const REST_MS = 5000;
const MOST_ROWS = 500;
const FIGURES = { pages: "Pages", clicks: "Clicks", purchases: "Purchases", value: "Value" };

let drawn; // The period that the tables are of.

const refresh = paced(async () => {
  if (!isVisible("reports")) return;
  const days = byId("days").value;
  const { answer, problem } = await poll(`reports?days=${days}`, QUERY_SECONDS);
  if (days !== byId("days").value) return;
  if (problem) return clear(note(problem.detail, "bad"));
  drawn = days;
  draw(answer);
}, REST_MS);

function clear(notice) {
  drawn = undefined;
  show(byId("report-notes"), notice);
  for (const id of ["report-totals", "report-days", "report-rules"]) show(byId(id));
}

function draw({ rows: all, window_days: window }) {
  const rows = all.filter((row) => row.placement !== OWN_PLACEMENT);
  const newest = rows.toSorted((a, b) => b.day.localeCompare(a.day) || b.pages - a.pages).slice(0, MOST_ROWS);
  const totals = [...Map.groupBy(rows, (row) => JSON.stringify([row.shelf, row.placement])).values()].map(sum);
  const headings = ["Shelf", "Placement", ...Object.values(FIGURES)];
  show(
    byId("report-notes"),
    rows.some((row) => isSimulated(row.placement)) && simulatedNote("The rows so marked come"),
    !rows.length && el("p.empty", {}, "No page was shown in this period."),
  );
  show(byId("report-totals"), table("Totals", headings, totals.sort((a, b) => b.pages - a.pages).map(cells), 2));
  const caption = newest.length < rows.length ? `By day: the newest ${MOST_ROWS} of ${count(rows.length)} rows` : "By day";
  show(byId("report-days"), table(caption, ["Day (UTC)", ...headings], newest.map((row) => [row.day, ...cells(row)]), 3));
  show(
    byId("report-rules"),
    `Each figure is under the day of its page. A purchase counts for a click up to ${window} days before it. `,
    "The console's own pages are left out.",
  );
}

function sum(rows) {
  const total = { ...rows[0] };
  for (const name of Object.keys(FIGURES)) total[name] = rows.reduce((sum, row) => sum + row[name], 0);
  return total;
}

function cells({ shelf, placement, pages, clicks, purchases, value }) {
  const place = placement === null ? el("span.muted", {}, "none") : el("bdi", {}, placement);
  const mark = isSimulated(placement) ? [" ", badge("simulated", "accent")] : [];
  return [shelf, [place, ...mark], count(pages), count(clicks), count(purchases), money(value)];
}

function open() {
  if (drawn !== byId("days").value) clear(el("p.empty", {}, "Counting…"));
  refresh(true);
}

export function startReports() {
  byId("days").addEventListener("change", open);
  on("view", open);
  on("poll", () => refresh());
}
