// Start-up, the key, and the poll that keeps every panel current.

import { hasKey, poll, useKey } from "./api.js";
import { startCatalog } from "./catalog.js";
import { byId, note, show } from "./dom.js";
import { startExperiments } from "./experiments.js";
import { startNewExperiment } from "./new-experiment.js";
import { startReports } from "./reports.js";
import { startRequest } from "./request.js";
import { startResults } from "./results.js";
import { drawStatus, healthOf, startService } from "./service.js";
import { emit, may, state } from "./state.js";
import { startStored } from "./stored.js";
import { startViews } from "./views.js";
import { startWhy } from "./why.js";

const POLL_MS = 1500;

let started = false;
let seen; // The version and feed position that the page reflects.
let schema;

function start(scopes) {
  started = true;
  state.scopes = scopes;
  startService();
  if (may("query")) {
    for (const startPanel of [startCatalog, startRequest, startResults, startStored, startWhy]) startPanel();
  } else {
    for (const id of ["catalog", "timings"]) byId(id).hidden = true;
    show(byId("workbench"), note("This key lacks the scope “query”, so it can neither search nor recommend."));
  }
  if (may("admin")) for (const startPanel of [startViews, startExperiments, startNewExperiment, startReports]) startPanel();
  document.querySelector("main").hidden = false;
}

/** Ask again after any change to the catalog, from whatever source. */
async function follow(status) {
  const now = `${status.version} ${status.feed_position}`;
  if (now === seen) return;
  const { answer, problem } = await poll("schema");
  if (problem) return showOutage(problem);
  seen = now;
  state.attributes = answer.attributes;
  const known = schema;
  schema = JSON.stringify(answer.attributes);
  emit(schema === known ? "catalog" : "attributes");
}

function showHealth(text, tone) {
  show(byId("health"), text);
  byId("health").className = `badge ${tone}`;
}

function showOutage(problem) {
  seen = schema = undefined;
  byId("outage").hidden = false;
  show(byId("outage"), problem.detail);
}

function askForKey(refusal) {
  show(byId("key-notes"), refusal && note(refusal, "bad"));
  byId("forget-key").hidden = !hasKey();
  byId("sign-in").showModal();
}

async function watch() {
  const { answer: status, problem } = await poll("status");
  byId("change-key").hidden = !hasKey() && problem?.code !== "unauthenticated";
  byId("metrics").hidden = !byId("change-key").hidden; // A link cannot carry the key.
  if (problem?.code === "unauthenticated") {
    document.querySelector("main").hidden = byId("views").hidden = byId("outage").hidden = true;
    showHealth("Locked", "warn");
    return askForKey(hasKey() && "That key is not known.");
  }
  if (problem) {
    showHealth(problem.code === "not_ready" ? "Not ready" : "Offline", "bad");
    showOutage(problem);
  } else {
    if (!started) start(status.scopes);
    showHealth(...healthOf(status));
    drawStatus(status);
    await follow(status);
    byId("outage").hidden = seen !== undefined;
    emit("poll");
  }
  setTimeout(() => requestAnimationFrame(watch), POLL_MS); // A hidden tab gets no frames, so it rests.
}

/** The second click of a double click would act again, or on whatever has moved under the pointer. */
function ignoreRepeat(event) {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

document.addEventListener("click", ignoreRepeat, { capture: true });
byId("change-key").addEventListener("click", () => askForKey());
byId("forget-key").addEventListener("click", () => useKey(null));
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
});
watch();
