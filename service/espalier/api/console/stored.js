// The stored history of the request's user. Events leave no mark in the status, so it is read at each poll.

import { paced, poll } from "./api.js";
import { byId, count, el, note, show, when } from "./dom.js";
import { fetchItem, nameOf } from "./items.js";
import { userId } from "./request.js";
import { emit, on, state } from "./state.js";

const MOST_SHOWN = 12;

let user = "";
let seen; // What the last read for `user` gave, as JSON.

const read = paced(async () => {
  const asked = user;
  if (!asked) return;
  const { answer, problem } = await poll(`users/${encodeURIComponent(asked)}`);
  const events = answer?.events; // A browser resolves an ID such as "..", and so asks for something else.
  const now = JSON.stringify(events ?? problem?.code ?? null);
  if (asked !== user || now === seen) return;
  const chips = await Promise.all((events ?? []).slice(-MOST_SHOWN).map(chip));
  if (asked !== user) return;
  const [changed, earlier] = [seen !== undefined, events?.length - MOST_SHOWN];
  seen = now;
  state.storeDown = problem?.code === "store_unavailable";
  show(byId("stored"), earlier > 0 && el("li.muted", {}, `${count(earlier)} earlier, and then`), chips);
  show(
    byId("stored-notes"),
    !events && note(`It cannot be read${problem ? `: ${problem.detail}` : "."}`, "warn"),
    events?.length === 0 && note("No history is stored for this user ID, so they count as a new visitor.", "warn"),
  );
  if (changed) emit("stored");
});

async function chip({ item_id: id, type, time }) {
  const item = await fetchItem(id);
  const title = [id, time && when(time)].filter(Boolean).join(" · ");
  return el("li.chip", { title }, el("bdi.name", {}, item ? nameOf(item) : id), type && el("bdi.muted", {}, type));
}

function follow() {
  if (userId() === user) return;
  [user, seen, state.storeDown] = [userId(), undefined, false];
  byId("stored-field").hidden = !user;
  show(byId("stored"), el("li.muted", {}, "Reading…"));
  show(byId("stored-notes"));
  read(true);
}

export function startStored() {
  for (const name of ["request", "attributes"]) on(name, follow);
  on("poll", () => read());
}
