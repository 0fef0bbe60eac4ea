// Which view is shown. The address names it, as in #reports or #experiments/NAME, so links and Back work.

import { byId, note } from "./dom.js";
import { emit, on, state } from "./state.js";

const VIEWS = ["requests", "experiments", "reports"];

export const isVisible = (view) => !byId(`${view}-view`).hidden && !document.hidden;

/** What follows the view's name in the address. */
export const subject = () => location.hash.split("/")[1];

export const isSimulated = (...names) => names.some((name) => name?.startsWith("simulated-"));

export const simulatedNote = (what) => note(`Simulated. ${what} from simulated shoppers, not from real ones.`, "accent");

function draw() {
  if (!state.versions) return; // Reports need what versions do: `admin`, over the whole catalog.
  const named = location.hash.slice(1).split("/")[0];
  const current = VIEWS.includes(named) ? named : VIEWS[0];
  byId("views").hidden = false;
  for (const [place, view] of VIEWS.entries()) {
    byId(`${view}-view`).hidden = view !== current;
    byId("views").children[place].ariaCurrent = view === current ? "page" : null;
  }
  emit("view");
}

export function startViews() {
  addEventListener("hashchange", draw);
  on("versions", () => byId("views").hidden && draw());
}
