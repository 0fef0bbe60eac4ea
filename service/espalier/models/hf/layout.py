"""A checkpoint's prompts and answers as token IDs, so that serving needs no tokenizer.

An answer is an item's codes and then the ending, such as a newline and EOS. The search sees the ending as
further levels of the SID, with codes that follow each level's own. So it is scored like any other token,
and a SID that is the start of a longer one still has a leaf to itself.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from espalier.arrays import Ints


@dataclass(frozen=True)
class Layout:
    opening: list[int]  # Before a history's first SID,
    between: list[int]  # between two,
    closing: list[int]  # and after its last.
    empty: list[int]  # The whole prompt when there is no history.
    start: list[int]  # What an encoder-decoder's decoder reads before the answer. Not scored.
    code_tokens: list[list[int]]  # Per level, each code's token, or -1 if it has none.
    ending: list[int]
    lengths: list[int]  # How many codes a SID may have.

    @cached_property
    def tokens(self) -> list[list[int]]:
        """Per level of the search, each code's token or -1, with the ending's among them."""
        levels = []
        for level in range(len(self.code_tokens) + len(self.ending)):
            own = self.code_tokens[level] if level < len(self.code_tokens) else []
            ending = [token if level - i in self.lengths else -1 for i, token in enumerate(self.ending)]
            while ending and ending[-1] < 0:
                ending.pop()
            levels.append(own + ending)
        return levels

    @cached_property
    def scored_tokens(self) -> list[int]:
        return sorted({token for level in self.tokens for token in level if token >= 0})

    @cached_property
    def fixed_prefix(self) -> list[int]:
        """The tokens that start every prompt, short of a whole prompt."""
        pairs = zip(self.opening, self.empty[:-1], strict=False)
        shared = next((i for i, (a, b) in enumerate(pairs) if a != b), len(self.empty) - 1)
        return self.opening[:shared]

    def prompt(self, sids: Ints) -> list[int]:
        """The prompt for a history [items, levels], oldest first."""
        if not len(sids):
            return self.empty
        prompt = list(self.opening)
        for i, sid in enumerate(sids.tolist()):
            prompt += self.between if i else []
            prompt += [
                own[code] for own, code in zip(self.code_tokens, sid, strict=False) if 0 <= code < len(own)
            ]
        return prompt + self.closing

    def answer(self, sid: Ints) -> list[int]:
        return [tokens[code] for tokens, code in zip(self.tokens, sid.tolist(), strict=True) if code >= 0]

    def with_ending(self, codes: Ints) -> Ints:
        """SIDs for the search from `codes`, padded with -1. One that cannot be spelled is all -1."""
        depth = len(self.tokens)
        given = np.full((len(codes), depth), -1, np.int32)
        given[:, : codes.shape[1]] = codes
        sids = np.full_like(given, -1)
        lengths = np.zeros(len(codes), np.int64)  # Of each row's leading run of codes that have tokens.
        for level, own in enumerate(self.code_tokens):
            more = (lengths == level) & np.isin(given[:, level], np.flatnonzero(np.array(own) >= 0))
            sids[more, level] = given[more, level]
            lengths += more
        bare = (sids == given).all(1)
        counts = [*map(len, self.code_tokens), *[0] * len(self.ending)]
        for length in self.lengths:
            for i in range(len(self.ending)):
                sids[lengths == length, length + i] = counts[length + i] + i
        # A SID may also arrive with its ending, as explain shows it.
        sids[~(np.isin(lengths, self.lengths) & (bare | (sids == given).all(1)))] = -1
        return sids
