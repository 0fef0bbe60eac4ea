"""What the Triton step reads about a child: its code, its score, whether it is live, and its bonus.

`level` and `record` point into the staged words. Where `wanted` is false, nothing is read.
"""

import triton
import triton.language as tl

from espalier.index import trie
from espalier.search import beam
from espalier.search.gpu.staging import CODE_BYTES, LISTED, LISTED_AT, MASK, ONLY, RULES, RULES_AT, STARTS

_END = tl.constexpr(trie.END)
_UNSCORED = tl.constexpr(beam.UNSCORED)
NOTHING = tl.constexpr(-float("inf"))


@triton.jit
def float_at(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def code_at(level: tl.tensor, ARRAY: tl.constexpr, at: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """An entry of the level's CODES or TAILS, whose type each version chooses for itself."""
    address = tl.load(level + ARRAY)
    size = tl.load(level + CODE_BYTES)
    if size == 1:
        code = tl.load(address.to(tl.pointer_type(tl.uint8)) + at, wanted, 0).to(tl.int32)
    elif size == 2:
        code = tl.load(address.to(tl.pointer_type(tl.int16)) + at, wanted, 0).to(tl.int32)
    else:
        code = tl.load(address.to(tl.pointer_type(tl.int32)) + at, wanted, 0)
    return code


@triton.jit
def log_sum_exp(
    logits: tl.tensor, vocab_size: tl.tensor, wanted: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """For the rows that start at `logits` [rows, 1]. NaN if a row holds NaN or +inf."""
    top = tl.full(wanted.shape, NOTHING, tl.float32)
    total = tl.full(wanted.shape, 0, tl.float32)
    for first in range(0, vocab_size, COLUMNS):
        code = first + tl.arange(0, COLUMNS)[None, :]
        logit = tl.load(logits + code, wanted & (code < vocab_size), NOTHING)
        higher = tl.maximum(top, tl.max(logit, 1)[:, None])
        shift = tl.where(higher > NOTHING, higher, 0.0)
        total = total * tl.exp(top - shift) + tl.sum(tl.exp(logit - shift), 1)[:, None]
        top = higher
    return top + tl.log(total)


@triton.jit
def add_step(
    score: tl.tensor, logits: tl.tensor, normalizer: tl.tensor, code: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """`score` after one more code. It cannot rise, even by rounding, and it stays finite."""
    step = tl.load(logits + code, wanted & (code != _END), 0.0) - normalizer
    total = tl.where((code == _END) | (step > 0), score, score + step)
    return tl.where(total > _UNSCORED, total, _UNSCORED)


@triton.jit
def items_below(level: tl.tensor, node: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    address = tl.load(level + STARTS)
    low = node
    high = node + 1
    if address != 0:
        starts = address.to(tl.pointer_type(tl.int32))
        low = tl.load(starts + node, wanted, 0)
        high = tl.load(starts + node + 1, wanted, 0)
    return low, high


@triton.jit
def bonus(
    records: tl.tensor, record: tl.tensor, low: tl.tensor, high: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """The most that an item from `low` to `high` can gain: a gain if any has it, a loss if all do."""
    rules = records + tl.load(record + RULES_AT)
    total = tl.full(low.shape, 0, tl.float32)
    for rule in range(tl.load(record + RULES).to(tl.int32)):
        members = _members(tl.load(rules + 2 * rule), low, high, wanted)
        amount = float_at(rules + 2 * rule + 1)
        total += tl.where(members >= tl.where(amount > 0, 1, high - low), amount, 0.0)
    return total


@triton.jit
def live(
    records: tl.tensor, record: tl.tensor, low: tl.tensor, high: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """Whether any item from `low` to `high` is eligible."""
    mask = tl.load(record + MASK)
    allowed = high - low
    if mask != 0:
        allowed = _members(mask, low, high, wanted)
    alive = wanted & (allowed > 0)

    only = tl.load(record + ONLY) != 0
    length = tl.load(record + LISTED).to(tl.int32)
    if only | (length > 0):
        # Listed items all lie within the mask. A range needs one candidate to live, and dies only if
        # it holds `allowed` exclusions, so both ask whether it holds some number of the listed.
        listed = records + tl.load(record + LISTED_AT)
        needed = tl.where(only, 1, allowed)
        doubtful = alive & (needed <= length)
        last = _count_below(listed, length, low, doubtful) + needed - 1
        doubtful &= last < length
        holds = doubtful & (tl.load(listed + last, doubtful, 0) < high)
        alive &= holds == only
    return alive


@triton.jit
def _count_below(listed: tl.tensor, length: tl.tensor, item: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """A binary search whose number of steps depends on `length` alone, so that all lanes keep in step."""
    count = tl.full(item.shape, 0, tl.int32)
    left = length
    while left > 0:
        half = (left + 1) >> 1
        passes = tl.load(listed + count + half - 1, wanted, 0) < item
        count += tl.where(passes, half, 0)
        left -= half
    return count


@triton.jit
def _members(bitmap: tl.tensor, low: tl.tensor, high: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    words = bitmap.to(tl.pointer_type(tl.int64))
    return _rank(words, high, wanted) - _rank(words, low, wanted)


@triton.jit
def _rank(words: tl.tensor, item: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    word = tl.load(words + (item >> 5), wanted, 0)
    bits = word.to(tl.uint32) & ((1 << (item & 31).to(tl.uint32)) - 1)
    # The interpreter has no population count. The compiler knows this one, and emits the instruction.
    bits -= bits >> 1 & 0x55555555
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333)
    bits = (bits + (bits >> 4)) & 0x0F0F0F0F
    return (word >> 32).to(tl.int32) + (bits * 0x01010101 >> 24).to(tl.int32)
