// Calls to the service. Paths are relative, so that the console also works under a proxy's prefix.

const KEY = "espalier-key";

export const SAVED_REQUEST = "espalier-request";

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

/** Start again with another key, or none, so that nothing that the last one saw stays on the page. */
export function useKey(key) {
  if (key) sessionStorage.setItem(KEY, key);
  else sessionStorage.removeItem(KEY);
  sessionStorage.removeItem(SAVED_REQUEST);
  location.reload();
}

/** A GET, or with a `body` a POST. It never throws: the result has `answer` or `problem`. */
export async function call(path, body, signal) {
  const headers = hasKey() ? { authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  const post = body && { method: "POST", body: JSON.stringify(body) };
  if (post) headers["content-type"] = "application/json";
  try {
    const response = await fetch(`v1/${path}`, { headers, signal, cache: "no-store", ...post });
    const document = await response.json();
    if (response.ok) return { answer: document, timing: response.headers.get("server-timing") };
    return { problem: { detail: `The service answered ${response.status}.`, ...document } };
  } catch {
    return { problem: { code: "unreachable", detail: "The service cannot be reached." } };
  }
}

/** A GET that is given up after `seconds`, so that a link that stalls cannot end a poll for good. */
export const poll = (path, seconds = 10) => call(path, undefined, AbortSignal.timeout(1000 * seconds));

export const QUERY_SECONDS = 600; // For a query of the event log.

/** The placement of the console's own pages. No experiment may have it, and it keeps them apart from a shop's. */
export const OWN_PLACEMENT = "console";

const REST = 4; // Times as long as a run took.

/**
 * A function that asks for `action` to be run. One run goes at a time, and all that is asked meanwhile makes one more.
 * A rest follows each run, so that an open console loads a slow service little. Asking with `true` skips the rest.
 */
export function paced(action, leastRestMs = 0) {
  let busy, wanted, hurried, wake;
  return async (hurry = false) => {
    wanted = true;
    hurried ||= hurry;
    if (hurry) wake?.();
    if (busy) return;
    busy = true;
    while (wanted) {
      wanted = hurried = false;
      const began = performance.now();
      await action().catch(reportError);
      const rest = Math.max(leastRestMs, REST * (performance.now() - began));
      if (!hurried) await new Promise((resolve) => setTimeout((wake = resolve), rest));
    }
    busy = false;
  };
}

/** Like `call`, but each use cancels the one before, whose result is then null. */
export function latestOnly() {
  let current;
  return async (path, body) => {
    current?.abort();
    const own = (current = new AbortController());
    const result = await call(path, body, own.signal);
    return own.signal.aborted ? null : result;
  };
}
