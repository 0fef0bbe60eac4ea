// The form that starts an experiment.

import { call } from "./api.js";
import { button, byId, el, field, note, offer, show } from "./dom.js";
import { rulesInWords } from "./experiments.js";
import { readRequest } from "./request.js";
import { may, on, state } from "./state.js";

const [LEAST_ARMS, MOST_ARMS] = [2, 10];

let starting = false;

const armRows = () => [...byId("new-arms").children];

/** Each model of the store's versions, under the newest version that has it. */
function models() {
  const newest = [...Map.groupBy(state.versions ?? [], (version) => version.model).values()].map(([version]) => version);
  return [["", "The live one"], ...newest.map(({ model, number }) => [model, `Version ${number} · ${model.slice(0, 7)}`])];
}

function addArm(name) {
  const row = el(
    "fieldset.inputs",
    {},
    field("Arm", "half", el("input", { value: name, required: "", maxlength: 64, spellcheck: false, autocapitalize: "off" })),
    field("Weight", "narrow", el("input", { type: "number", min: 1e-6, step: "any", value: 50, required: "" })),
    field("Model", "half", el("select")),
    el("label.check", {}, el("input", { type: "checkbox" }), "With the request's rules"),
    button("Remove", "Remove this arm", "remove", () => {
      row.remove();
      draw();
      byId("add-arm").focus();
    }),
  );
  byId("new-arms").append(row);
  return row;
}

/** The shelf, boosts, slots and caps of the request being edited, or null while it has a fault. */
function requestRules() {
  const request = may("query") ? readRequest() : {};
  return request && { shelf: request.shelf, boosts: request.boosts, slots: request.slots, caps: request.caps };
}

function draw() {
  const [rows, rules] = [armRows(), requestRules()];
  const words = rulesInWords(rules ?? {});
  for (const [place, row] of rows.entries()) {
    const check = row.querySelector("[type=checkbox]");
    row.ariaLabel = place ? `Arm ${place + 1}` : "Arm 1, the control";
    row.querySelector("button").hidden = rows.length <= LEAST_ARMS;
    check.disabled = !words.length;
    check.checked &&= !check.disabled;
    offer(row.querySelector("select"), models());
  }
  byId("add-arm").disabled = rows.length >= MOST_ARMS;
  const none = rules ? "To test a shelf, boosts, slots or caps, set them under Requests." : "The request has a fault, so its rules cannot be used.";
  show(byId("new-rules"), words.length ? `The request's rules: ${words.join(" · ")}` : may("query") && none);
}

function readArm(row) {
  const [name, weight, model, check] = row.elements;
  const rules = check.checked && requestRules();
  return { name: name.value.trim(), weight: Number(weight.value), model: model.value || undefined, ...rules };
}

async function start() {
  const [name, placement] = ["new-name", "new-placement"].map((id) => byId(id).value.trim());
  starting = true;
  show(byId("new-notes"), note("Starting…"));
  const { problem } = await call("experiments", { name, placement, arms: armRows().map(readArm) });
  starting = false;
  show(byId("new-notes"), problem ? note(problem.detail, "bad") : note(`Started ${name}.`));
  if (problem) return;
  byId("new-name").value = "";
  if (!byId("experiments-view").hidden) location.hash = `experiments/${name}`;
}

export function startNewExperiment() {
  for (const name of ["control", "new"]) addArm(name);
  byId("add-arm").addEventListener("click", () => {
    addArm("").elements[0].focus();
    draw();
  });
  byId("new-experiment").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!starting) start();
  });
  for (const name of ["view", "versions"]) on(name, () => byId("experiments-view").hidden || draw());
}
