// The list of experiments, one's results, and stopping it.

import { call, paced, poll, QUERY_SECONDS } from "./api.js";
import { badge, button, byId, confirmed, count, el, money, note, show, table, when } from "./dom.js";
import { inWords, plot } from "./plot.js";
import { on } from "./state.js";
import { isSimulated, isVisible, simulatedNote, subject } from "./views.js";

const REST_MS = 2000;
const MEASURES = { clicks: "Clicks", purchases: "Purchases", value: "Value" };

let experiments = []; // Newest first.
let chosen;
let final = false; // The results shown are those of a stopped experiment, and will not change.
let stopping = false;

// The list is quick and results may be slow, so neither waits for the other.
const list = paced(async () => {
  if (!isVisible("experiments")) return;
  const { answer, problem } = await poll("experiments");
  const empty = !answer?.experiments.length && el("p.muted", {}, "There has been none yet.");
  show(byId("experiments-notes"), problem ? note(problem.detail, "bad") : empty);
  if (problem) return;
  experiments = answer.experiments;
  choose();
}, REST_MS);

const measure = paced(async () => {
  const experiment = chosen;
  if (!isVisible("experiments") || !experiment || final) return;
  const { answer, problem } = await poll(`experiments/${experiment.name}`, QUERY_SECONDS);
  if (chosen?.name !== experiment.name) return;
  if (problem) return clearResults(note(problem.detail, "bad"));
  final = answer.stopped !== null;
  drawResults(answer, experiment);
}, REST_MS);

/** The one that the address names, or else the newest. */
function choose() {
  const before = chosen;
  chosen = experiments.find(({ name }) => name === subject()) ?? experiments[0];
  show(byId("experiment-list"), experiments.map(row));
  byId("experiment").hidden = !chosen;
  if (!chosen) return;
  if (chosen.name !== before?.name) {
    final = false;
    show(byId("experiment-notes"));
    clearResults(el("p.muted", {}, "Counting…"));
  }
  drawHeading(chosen);
  if (chosen.name !== before?.name || chosen.stopped !== before.stopped) measure(true);
}

function row({ name, placement, started, stopped }) {
  const link = el("a.name", { href: `#experiments/${name}`, "data-key": name, "aria-current": name === chosen.name }, name);
  return el(
    "li",
    {},
    el("div.item", {}, link, el("span.muted", {}, el("bdi", {}, placement), ` · ${when(started)}`)),
    isSimulated(name, placement) && badge("simulated", "accent"),
    stopped ? badge("stopped") : badge("running", "good"),
  );
}

function drawHeading({ name, placement, started, stopped, promoted, arms }) {
  const promote = (arm) => button(`Promote ${arm.name}`, `Stop, and promote ${arm.name}`, `promote ${name} ${arm.name}`, () => stop(name, arm));
  const end = stopped ? ` to ${when(stopped)}. ${promoted ?? "No arm"} was promoted.` : ".";
  show(byId("experiment-title"), name);
  show(byId("experiment-actions"), !stopped && [...arms.map(promote), button("Stop", `Stop ${name}`, `stop ${name}`, () => stop(name))]);
  show(
    byId("experiment-about"),
    el("p.muted", {}, "On the placement ", el("bdi", {}, placement), `, from ${when(started)}${end}`),
    isSimulated(name, placement) && simulatedNote("These figures come"),
  );
}

function clearResults(notice) {
  show(byId("outcome"), notice);
  for (const id of ["arms", "plots", "looks"]) show(byId(id));
  byId("looks-text").hidden = true;
}

function drawResults({ started, arms, balanced, winner, verdict, looks }, experiment) {
  show(
    byId("outcome"),
    el(`p.note.verdict.${!balanced ? "bad" : winner === null ? "" : "good"}`, {}, verdict),
    el("p.muted", {}, balanced ? "Balanced: the arms' sizes fit their weights." : "Not balanced: the arms' sizes do not fit their weights."),
  );
  const cells = (arm, place) => [
    [el("bdi", {}, arm.name), " ", arm.name === winner && badge("winner", "good"), setup(experiment.arms[place])],
    String(arm.weight),
    ...[arm.users, arm.pages, arm.clicks, arm.purchases].map(count),
    money(arm.value),
  ];
  show(byId("arms"), table("", ["Arm", "Weight", "Users", "Pages", ...Object.values(MEASURES)], arms.map(cells)));

  const plotsOf = ([arm, own]) => [
    el("h3", {}, "Lift of ", el("bdi", {}, arm), " over ", el("bdi", {}, arms[0].name)),
    ...Object.entries(MEASURES).map(([key, title]) => plot(`${title} per user`, started, own.map(({ time, lift }) => ({ time, ...lift[key] })))),
  ];
  const legend = "The line is the estimate and the band its interval, which holds however often you look. While the band covers 0%, the difference may be chance.";
  show(byId("plots"), [...Map.groupBy(looks, (look) => look.arm)].flatMap(plotsOf), looks.length > 0 && el("p.muted", {}, legend));
  const line = ({ time, arm, lift }) => [when(time, { second: "2-digit" }), el("bdi", {}, arm), ...Object.keys(MEASURES).map((key) => inWords(lift[key]))];
  show(byId("looks"), table("", ["Time", "Arm", ...Object.values(MEASURES)], looks.toReversed().map(line), 2));
  byId("looks-text").hidden = !looks.length;
}

/** The rules of an arm or a request, each in a few words. */
export const rulesInWords = ({ shelf, boosts = [], slots = [], caps = [], goal }) => [
  ...(shelf ? [`shelf ${shelf}`] : []),
  ...boosts.map(({ filter, factor }) => `boost ×${factor} where ${filter}`),
  ...slots.map(({ filter, positions }) => `slots ${positions.join(", ")} where ${filter}`),
  ...caps.map(({ attribute, max }) => `at most ${max} per ${attribute}`),
  ...(goal ? [`goal ${goal}`] : []),
];

const setup = (arm) => el("div.muted", { title: `Model ${arm.model}` }, [`model ${arm.model.slice(0, 7)}`, ...rulesInWords(arm)].join(" · "));

async function stop(name, arm) {
  const rules = arm && rulesInWords(arm).length ? " Its rules are not kept, so add them to your requests." : "";
  const effect = arm ? `That arm's model, ${arm.model.slice(0, 7)}, becomes the live one for all requests.${rules}` : "All its users get the live model.";
  const question = arm ? `Stop ${name}, and promote ${arm.name}?` : `Stop ${name}?`;
  if (stopping || !(await confirmed(question, `${effect} The results are kept, but it cannot be resumed.`, arm ? "Promote" : "Stop"))) return;
  stopping = true;
  show(byId("experiment-notes"), note(`Stopping ${name}…`));
  const { problem } = await call(`experiments/${name}/stop`, { promote: arm?.name });
  stopping = false;
  show(byId("experiment-notes"), problem ? note(problem.detail, "bad") : note(`${name} has stopped.`));
  list(true);
}

export function startExperiments() {
  on("view", () => {
    choose();
    list(true);
  });
  on("poll", () => {
    list();
    measure();
  });
}
