// The request panel: its inputs, the request that they spell, and a refusal shown at its cause.

import { OWN_PLACEMENT, SAVED_REQUEST } from "./api.js";
import { button, byId, debounced, el, field, offer, show } from "./dom.js";
import { attributesIn } from "./filters.js";
import { nameOf, shownFields } from "./items.js";
import { emit, may, on, state } from "./state.js";

const SAVED_FORMAT = 2;
const SAVED_INPUTS = ["shelf", "query", "filter", "k", "effort", "user"];

const form = byId("request");

export const invalidInput = () => form.querySelector("input:invalid");

const filterInput = () => el("input.code", { spellcheck: false, autocapitalize: "off" });

function offerAttributes(select, chosen) {
  const names = Object.keys(state.attributes).filter((name) => state.attributes[name] !== "list");
  return offer(select, names.map((name) => [name, name]), chosen);
}

const attributeSelect = () => offerAttributes(el("select"), state.attributes.brand === "text" ? "brand" : "");

// For each kind of rule: its two inputs, the name of the first, and the rule that their values spell.
const RULES = {
  boosts: {
    subject: "filter",
    fields: () => [
      field("Boost items where", "wide", filterInput()),
      field("Factor", "narrow", el("input", { type: "number", min: 1e-9, step: "any", value: 2, required: "" })),
    ],
    read: (filter, factor) => ({ filter, factor: Number(factor) }),
  },
  slots: {
    subject: "filter",
    fields: () => [
      field("Keep slots for items where", "wide", filterInput()),
      field("Positions", "narrow", el("input", { pattern: "[ ,]*([1-9][0-9]*([ ,]+|$))+", value: "2, 5", required: "" })),
    ],
    read: (filter, positions) => ({ filter, positions: positions.match(/\d+/g).map(Number) }),
  },
  caps: {
    subject: "attribute",
    fields: () => [
      field("Cap items with the same", "wide", attributeSelect()),
      field("At most", "narrow", el("input", { type: "number", min: 1, value: 2, required: "" })),
    ],
    read: (attribute, max) => ({ attribute, max: Number(max) }),
  },
};

const inputsOf = (rule) => [...rule.querySelectorAll("input, select")];

/** `values` are for its two inputs, which are returned. */
export function addRule(kind, values = []) {
  const rule = el("div.inputs", { "data-kind": kind }, RULES[kind].fields());
  const remove = button("Remove", "Remove this rule", "remove", () => {
    rule.remove();
    form.querySelector(`[data-rule=${kind}]`).focus();
    emit("request");
  });
  rule.append(remove);
  byId("rules").append(rule);
  const inputs = inputsOf(rule);
  if (kind === "caps" && values.length) offerAttributes(inputs[0], values[0]);
  for (const [place, value] of values.entries()) inputs[place].value = value;
  return inputs;
}

/** The inputs as typed, faults and all. They last until the tab closes or the key changes. */
function save() {
  const saved = {
    format: SAVED_FORMAT,
    history: state.history,
    anchors: state.anchors,
    inputs: Object.fromEntries(SAVED_INPUTS.map((id) => [id, byId(id).value])),
    rules: [...byId("rules").children].map((rule) => [rule.dataset.kind, inputsOf(rule).map((input) => input.value)]),
  };
  sessionStorage.setItem(SAVED_REQUEST, JSON.stringify(saved));
}

function restore() {
  const saved = JSON.parse(sessionStorage.getItem(SAVED_REQUEST));
  if (saved?.format !== SAVED_FORMAT) return;
  [state.history, state.anchors] = [saved.history, saved.anchors];
  for (const id of SAVED_INPUTS) byId(id).value = saved.inputs[id];
  for (const [kind, values] of saved.rules) addRule(kind, values);
}

export const userId = () => byId("user").value.trim();

/** The request, or null while an input holds something that it cannot take. */
export function readRequest() {
  const invalid = invalidInput();
  if (invalid) {
    markFault(invalid, invalid.validationMessage);
    return null;
  }
  const request = {
    shelf: byId("shelf").value || undefined,
    anchors: state.anchored ? state.anchors.map((item) => item.id) : undefined,
    query: byId("query").value.trim() || undefined,
    history: state.history.map((item) => item.id),
    user_id: userId() || undefined,
    k: Number(byId("k").value),
    filter: byId("filter").value.trim() ? byId("filter").value : undefined,
    ...JSON.parse(byId("effort").value),
  };
  for (const rule of byId("rules").children) {
    const { kind } = rule.dataset;
    const [subject, amount] = inputsOf(rule);
    delete subject.dataset.field;
    if (!subject.value.trim()) continue;
    request[kind] ??= [];
    subject.dataset.field = `${kind}[${request[kind].length}].${RULES[kind].subject}`;
    request[kind].push(RULES[kind].read(subject.value, amount.value));
  }
  const rules = [request, ...Object.keys(RULES).flatMap((kind) => request[kind] ?? [])];
  state.named = rules.flatMap(({ filter, attribute }) => attribute ?? attributesIn(filter ?? ""));
  return { ...request, fields: shownFields() };
}

/** A request as the console itself sends it. */
export const asTrial = (request) => ({ ...request, placement: OWN_PLACEMENT, min_feed_position: state.written });

/** Show a refusal under the input that caused it. False if it names none. */
export function showFault(problem) {
  const input = [...form.querySelectorAll("[data-field]")].find((each) => each.dataset.field === problem.field);
  if (input) markFault(input, problem.detail.replace(`${problem.field}: `, ""), problem.column);
  return Boolean(input);
}

export function clearFault() {
  byId("fault")?.remove();
  for (const input of form.querySelectorAll("[aria-invalid]")) {
    input.removeAttribute("aria-invalid");
    input.removeAttribute("aria-errormessage");
  }
}

function markFault(input, message, column) {
  clearFault();
  input.setAttribute("aria-invalid", true);
  input.setAttribute("aria-errormessage", "fault");
  const fault = el("p.note.bad", { id: "fault", role: "alert" }, column && excerpt(input.value, column), message);
  (input.matches(".wide > *") ? input.parentElement : input.closest(".inputs").lastElementChild).after(fault);
}

/** The text, with the word at `column` marked. Columns count code points, from 1. */
function excerpt(text, column) {
  const characters = [...text];
  const [, word, rest] = characters.slice(column - 1).join("").match(/^(\S*)(.*)$/s);
  return el("code", {}, characters.slice(0, column - 1).join(""), el("mark", {}, word || " "), rest);
}

/** `list` is "history" or "anchors". */
function drawChips(list, empty) {
  const chips = state[list].map((item, place) => {
    const remove = button("×", `Remove from ${list}: ${nameOf(item)}`, `remove ${place} ${item.id}`, () => {
      state[list].splice(place, 1);
      emit("picked");
    });
    return el("li.chip", {}, el("bdi.name", {}, nameOf(item)), remove);
  });
  show(byId(list), chips.length ? chips : el("li.muted", {}, empty));
}

function drawPicked() {
  state.anchored = byId("shelf").selectedOptions[0].hasAttribute("data-anchored");
  byId("anchors-field").hidden = !state.anchored;
  drawChips("anchors", "Press Anchor on an item of the catalog.");
  const empty = userId() ? "Nothing is added to the stored history." : "Empty, as for a new visitor.";
  drawChips("history", `${empty} Add items from the catalog.`);
}

function drawAttributes() {
  const entries = Object.entries(state.attributes);
  const first = (wanted) => entries.find(([name, kind]) => kind === wanted && /^[a-z_]\w*$/.test(name))?.[0];
  const example = [first("number") && `${first("number")} < 50`, first("boolean")].filter(Boolean).join(" AND ");
  byId("filter").placeholder = example || "id != 'A'";
  const names = [["id", "text"], ...entries].flatMap(([name, kind]) => [" ", el("code", { title: kind }, name)]);
  show(byId("attributes"), "Filter by", names);
  for (const select of byId("rules").querySelectorAll("select")) offerAttributes(select);
}

export function startRequest() {
  byId("user-field").hidden = !may("users");
  form.addEventListener("input", debounced(() => emit("request")));
  for (const add of form.querySelectorAll("[data-rule]")) {
    add.addEventListener("click", () => {
      addRule(add.dataset.rule)[0].focus();
      emit("request");
    });
  }
  on("attributes", drawAttributes);
  on("attributes", drawPicked); // They say which one names an item.
  form.addEventListener("input", save);
  byId("shelf").addEventListener("input", drawPicked);
  for (const name of ["picked", "request"]) {
    on(name, drawPicked);
    on(name, save);
  }
  restore();
  drawPicked();
}
