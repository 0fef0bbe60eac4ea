// What the console reads in a filter, to show more about it. Only the service parses one.

import { call } from "./api.js";
import { state } from "./state.js";

const WORD = /'(?:[^']|'')*'|"(?:[^"]|"")*"|`(?:[^`]|``)*`|[\p{L}\p{N}_]+/gu;
const MOST_LOOKUPS = 5;

const unquoted = (word) => word.slice(1, -1).replaceAll(word[0].repeat(2), word[0]);

/** The attributes that it names, and its quoted texts. */
export function wordsOf(filter) {
  const [words, isText] = [filter.match(WORD) ?? [], (word) => /^['"]/.test(word)];
  const names = words.filter((word) => !isText(word)).map((word) => (word[0] === "`" ? unquoted(word) : word));
  return {
    names: [...new Set(names)].filter((name) => name === "id" || Object.hasOwn(state.attributes, name)),
    texts: [...new Set(words.filter(isText).map(unquoted))],
  };
}

/** A hint for each of its texts that the catalog has in another case, as far as a search for that text shows. */
export async function otherSpellings(filter) {
  const { names, texts } = wordsOf(filter);
  const hints = texts.slice(0, MOST_LOOKUPS).map(async (text) => {
    const { answer } = await call(`items?${new URLSearchParams({ q: text, limit: 100 })}`);
    const values = (answer?.items ?? []).flatMap(({ id, fields }) => names.flatMap((name) => (name === "id" ? id : fields[name])));
    const other = values.find((value) => typeof value === "string" && value.toLowerCase() === text.trim().toLowerCase());
    return other && !values.includes(text) && `Text must match exactly. The catalog has '${other}', but the filter says '${text}'.`;
  });
  return (await Promise.all(hints)).filter(Boolean);
}
