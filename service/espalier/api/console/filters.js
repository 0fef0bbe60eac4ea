// What the console reads in a filter, to show more about it. Only the service parses one.

import { state } from "./state.js";

const WORD = /'(?:[^']|'')*'|"(?:[^"]|"")*"|`(?:[^`]|``)*`|[\p{L}\p{N}_]+/gu;

const unquoted = (word) => word.slice(1, -1).replaceAll(word[0].repeat(2), word[0]);

export function attributesIn(filter) {
  const words = (filter.match(WORD) ?? []).filter((word) => !/^['"]/.test(word));
  return words.map((word) => (word[0] === "`" ? unquoted(word) : word)).filter((name) => Object.hasOwn(state.attributes, name));
}
