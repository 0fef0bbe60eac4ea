// The worker's figures, and the store's versions.

import { call, latestOnly } from "./api.js";
import { badge, button, byId, confirmed, count, el, facts, milliseconds, note, show, when } from "./dom.js";
import { emit, may, state } from "./state.js";

const fetchVersions = latestOnly();
let listed; // The active version when the list was drawn.
let building = false;
let announced; // The version that a note says is live.

export function drawStatus(status) {
  const { latency_ms: latency, feed_lag_seconds: lag } = status;
  show(
    byId("figures"),
    facts([
      ["Version", status.version],
      ["Feed lag", lag < 1 ? `${Math.round(1000 * lag)} ms` : `${count(Math.round(lag))} s`],
      ["Latency p50", latency ? milliseconds(latency.p50) : "—"],
      ["Latency p99", latency ? milliseconds(latency.p99) : "—"],
    ]),
  );
  const counts = {
    "Indexed items": status.indexed,
    Pending: status.pending,
    Unplaced: status.unplaced,
    "Rejected entries": status.rejected_entries,
    "Queued requests": status.queue_depth,
  };
  const visible = Object.entries(counts).filter(([, value]) => Number.isFinite(value));
  show(byId("counts"), facts(visible.map(([name, value]) => [name, count(value)])));
  show(byId("catalog-size"), Number.isFinite(status.items) && `${count(status.items)} items`);
  show(byId("warnings"), warningsOf(status).map((text) => note(text, "warn")));
  if (status.active_version > announced) announce();
  if (may("admin") && listed !== status.active_version) drawVersions(status.active_version);
}

/** The header's word for it, and its tone. */
export function healthOf(status) {
  if (!status.ready) return ["Not ready", "warn"];
  const impaired = !status.feed_connected || status.feed_gap || status.refused_version || state.storeDown;
  return impaired ? ["Degraded", "warn"] : status.warnings.length ? ["Has warnings", "warn"] : ["Ready", "good"];
}

function warningsOf(status) {
  return [
    !status.feed_connected && "The feed is out of reach, so stock may be stale.",
    state.storeDown && !status.warnings.length && "Stored histories cannot be read.", // Not every key gets warnings.
    status.feed_gap && "Part of the feed was lost. Push the catalog with --replace.",
    status.refused_version && `A version was refused: ${status.refused_version}`,
    ...status.warnings,
    ...status.recent_rejections.slice(-3).map((entry) => `Feed entry ${entry.position}: ${entry.problem}`),
  ].filter(Boolean);
}

async function drawVersions(active) {
  listed = active;
  const result = await fetchVersions("versions");
  if (!result) return;
  const { answer, problem } = result;
  if (problem?.code === "forbidden") return; // A key that sees only part of the catalog.
  byId("versions").hidden = false;
  if (problem) {
    listed = undefined;
    return show(byId("version-list"), el("li.muted", {}, problem.detail));
  }
  const live = answer.versions.find((version) => version.active);
  byId("rollback").disabled = !live?.can_roll_back;
  show(byId("version-list"), answer.versions.map((version) => row(version, live?.model)));
  state.versions = answer.versions;
  emit("versions");
}

function row({ number, active, model, created, reason }, serving) {
  const activate = () => swap(`versions/${number}/activate`, `Serve the model of version ${number}?`);
  return el(
    "li",
    {},
    el(
      "div.item",
      {},
      el("div", {}, el("span.name", {}, `Version ${number}`), el("code", { title: `Model ${model}` }, model.slice(0, 7))),
      el("span.muted", { title: reason }, `${when(created)} · ${reason}`),
    ),
    active && badge("active", "good"),
    model !== serving && button("Activate", `Activate version ${number}`, `activate ${number}`, activate),
  );
}

function announce(notice, version) {
  announced = version;
  show(byId("versions-notes"), notice);
}

async function swap(path, question) {
  const detail = "Every worker will swap to a new version, made of that model and today's catalog. Stock changes stay.";
  if (building || !(await confirmed(question, detail, "Swap"))) return;
  building = true;
  announce(note("Building the new version…"));
  const { answer, problem } = await call(path, {});
  building = false;
  const outcome = problem ? note(problem.detail, "bad") : note(`Version ${answer.version.number} is live.`, "good");
  announce(outcome, answer?.version.number);
}

export function startService() {
  byId("rollback").addEventListener("click", () => swap("versions/rollback", "Roll back to the previous model?"));
}
