// What the panels share, and how they tell each other that it changed.

export const state = {
  scopes: [],
  attributes: {}, // Name to kind, as this key sees them.
  history: [], // Items, oldest first.
  anchors: [], // Items.
  anchored: false, // The chosen shelf starts from anchors.
  named: [], // The attributes that the request's filters and caps name.
  storeDown: false, // The last stored history that was asked for could not be read.
  versions: null, // The store's, newest first, if this key may see them.
  written: undefined, // The feed position of this tab's last change, which its requests wait for.
};

export const may = (scope) => state.scopes.includes(scope);

const events = new EventTarget();

/**
 * "request": ask again. "attributes", "named", "versions" and "view": those changed.
 * "picked": the history or the anchors did. "stock": this tab changed an item.
 * "catalog": it changed, here or elsewhere. "stored": the user's stored history did. "poll": the service answered one.
 */
export const emit = (name, detail) => events.dispatchEvent(new CustomEvent(name, { detail }));

export const on = (name, listener) => events.addEventListener(name, (event) => listener(event.detail));
