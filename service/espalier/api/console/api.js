// Calls to the service. Paths are relative, so that the console also works under a proxy's prefix.

const KEY = "espalier-key";

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

/** Start again with another key, or none, so that nothing that the last one saw stays on the page. */
export function useKey(key) {
  if (key) sessionStorage.setItem(KEY, key);
  else sessionStorage.removeItem(KEY);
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
