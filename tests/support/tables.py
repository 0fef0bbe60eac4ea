"""A model that is a table look-up, and the brute-force scorer that searches are checked against."""

import math

import numpy as np
import torch

from espalier.search.decoder import Decoder


class TableDecoder(Decoder):
    """Logits depend on the owner, the level and a digest of the whole prefix."""

    def __init__(self, table):
        self.table = torch.as_tensor(table, dtype=torch.float32)  # [owners, depth, contexts, vocabulary]
        self.calls = []

    @classmethod
    def random(cls, depth, vocab_size, owners=1, seed=0, spread=2.0):
        return cls(np.random.default_rng(seed).normal(0, spread, (owners, depth, 61, vocab_size)))

    def logits(self, owners, codes, levels):
        self.calls.append((len(owners), levels))
        table = self.table.to(owners.device)
        for level in levels:
            digest = (codes[:, :level] * (1 + 6 * torch.arange(level, device=codes.device))).sum(1)
            yield table[owners, level, digest % table.shape[2]]

    def score(self, sids, owner=0):
        """Every SID's score in float64, worked out with no part of the search."""
        sids, table = np.asarray(sids, np.int64), self.table[owner].double().numpy()
        with np.errstate(all="ignore"):
            log_probs = table - np.logaddexp.reduce(table, axis=-1, keepdims=True)
        total = np.zeros(len(sids))
        for level in range(sids.shape[1]):
            context = (sids[:, :level] * (1 + 6 * np.arange(level))).sum(1) % table.shape[1]
            total += np.where(sids[:, level] < 0, 0, log_probs[level, context, sids[:, level]])
        return total


def eligible(query, size):
    return [
        item
        for item in range(size)
        if (query.mask is None or item in query.mask)
        and (query.candidates is None or item in query.candidates)
        and item not in query.exclude
    ]


def rank_of(query, scores, item):
    bonus = sum(bonus for members, bonus in query.bonuses if item in members)
    return scores[item] + bonus if math.isfinite(scores[item]) else -math.inf


def reference(query, scores):
    """The best k eligible items, from the scores of all."""
    return sorted(eligible(query, len(scores)), key=lambda item: -rank_of(query, scores, item))[: query.k]
