// Espalier from a browser: pages and events for the user of one token. docs/storefront.md is the manual.

const RESEND_MS = 60_000; // An event takes the server's time, so an older one would be misdated.
const EVENTS_WAIT_MS = 500; // How long a request for a page waits for the events that were sent before it.

/** `code` is the service's, or else `unreachable`, `bad_answer` or `no_token`. */
export class EspalierError extends Error {
  name = "EspalierError";

  constructor({ code, detail, status = 0, field, column }, cause) {
    super(detail, { cause });
    Object.assign(this, { code, status, field, column });
  }
}

export class Espalier {
  #url;
  #token;
  #getToken;
  #renewal;
  #sending = new Set();

  /** `getToken` gives a new user token, whenever there is no `token` yet or the service refuses it. */
  constructor({ token, getToken, url = new URL(".", import.meta.url) } = {}) {
    this.#url = String(url).replace(/\/+$/, "");
    this.#token = token;
    this.#getToken = getToken;
    for (const entry of this.#outbox()) this.#deliver(entry).catch(() => {}); // Their page is gone.
  }

  /** The page for one request. */
  async recommend(request = {}, { signal } = {}) {
    await this.#eventsSent();
    return this.#call("recommend", request, { signal });
  }

  /** A page or an EspalierError for each request, in order. */
  async recommendBatch(requests, { signal } = {}) {
    await this.#eventsSent();
    const { responses } = await this.#call("recommend/batch", { requests }, { signal });
    return responses.map((answer) => (answer.error ? new EspalierError(answer.error) : answer));
  }

  /** One item, with its `fields` and whether it is `available`. */
  item(id, { signal } = {}) {
    return this.#call(`items/${encodeURIComponent(id)}`, undefined, { signal });
  }

  /** Send an event or a list of them, credited to the `page` that led to them. The user may leave at once. */
  send(events, page) {
    // With the user named, nobody who signs in meanwhile gets these events. Before the first token there is
    // no user to name, so they are those of the tab's next token.
    const shared = { user_id: userOf(this.#token), recommendation_id: page?.recommendation_id };
    const own = [events].flat().map((event) => ({ ...shared, event_id: newId(), ...event }));
    const entry = { id: newId(), time: Date.now(), events: own };
    this.#outbox((entries) => [...entries, entry]);
    return this.#deliver(entry);
  }

  async #deliver({ id, events }) {
    const forget = () => this.#outbox((entries) => entries.filter((entry) => entry.id !== id));
    const sending = this.#call("events", { events }, { keepalive: true });
    this.#sending.add(sending);
    try {
      await sending;
      forget();
    } catch (error) {
      const refused = error.status >= 400 && error.status < 500 && error.code !== "overloaded";
      if (refused) forget(); // One that only failed may yet be stored.
      throw error;
    } finally {
      this.#sending.delete(sending);
    }
  }

  // The events that have had no answer, after `change`. `keepalive` saves a call that has begun, but not one
  // that still waits for a token, so the tab's next page sends these again. Their IDs make that safe.
  #outbox(change = (entries) => entries) {
    const name = `espalier ${this.#url}`;
    try {
      const stored = JSON.parse(sessionStorage.getItem(name) ?? "[]");
      const entries = change(stored.filter((entry) => Date.now() - entry.time < RESEND_MS));
      if (entries.length) sessionStorage.setItem(name, JSON.stringify(entries));
      else sessionStorage.removeItem(name);
      return entries;
    } catch {
      return []; // The browser may deny storage.
    }
  }

  #eventsSent() {
    if (!this.#sending.size) return;
    const late = new Promise((resolve) => setTimeout(resolve, EVENTS_WAIT_MS));
    return Promise.race([Promise.allSettled(this.#sending), late]);
  }

  async #call(path, message, options) {
    if (!this.#token && this.#getToken) await this.#renew();
    const token = this.#token;
    try {
      return await this.#fetch(path, message, options);
    } catch (error) {
      if (error.status !== 401 || !this.#getToken) throw error;
      if (token === this.#token) await this.#renew();
      return this.#fetch(path, message, options);
    }
  }

  /** Calls that need a token at the same time share one. */
  #renew() {
    const renew = async () => {
      const token = await this.#getToken();
      if (typeof token !== "string" || !/^\s*[!-~]+\s*$/.test(token)) throw new Error("it gave no token");
      this.#token = token.trim();
    };
    this.#renewal ??= renew()
      .catch((error) => {
        throw new EspalierError({ code: "no_token", detail: `getToken failed: ${error?.message}` }, error);
      })
      .finally(() => (this.#renewal = undefined));
    return this.#renewal;
  }

  async #fetch(path, message, options) {
    const headers = this.#token ? { authorization: `Bearer ${this.#token}` } : {};
    const sent = message === undefined ? {} : { method: "POST", body: JSON.stringify(message) };
    if (sent.body) headers["content-type"] = "application/json";
    let response, answer;
    try {
      response = await fetch(`${this.#url}/v1/${path}`, { ...options, ...sent, headers });
      answer = await response.json();
    } catch (error) {
      options.signal?.throwIfAborted();
      if (!response) {
        const detail = `${this.#url} is out of reach, or its --cors-origin lacks ${globalThis.origin}`;
        throw new EspalierError({ code: "unreachable", detail }, error);
      }
    }
    if (response.ok && answer) return answer;
    const detail = `${this.#url} answered ${response.status}, and not as Espalier does`;
    const problem = answer?.code && answer.detail ? answer : { code: "bad_answer", detail };
    throw new EspalierError({ ...problem, status: response.status });
  }
}

function userOf(token) {
  try {
    const bytes = atob(token.split(".")[1].replaceAll("-", "+").replaceAll("_", "/"));
    return JSON.parse(new TextDecoder().decode(Uint8Array.from(bytes, (byte) => byte.charCodeAt(0)))).sub;
  } catch {
    return undefined;
  }
}

function newId() {
  return crypto.getRandomValues(new Uint32Array(3)).join("-"); // `randomUUID` needs HTTPS.
}
