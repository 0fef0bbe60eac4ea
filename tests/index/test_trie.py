from pathlib import Path

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from espalier.errors import Damaged, InvalidInput
from espalier.index.bitmap import Bitmap, rank
from espalier.index.build import build_trie
from espalier.index.trie import Trie
from espalier.search.cpu import CpuKernel
from espalier.search.proof import beam_search
from espalier.search.query import Query
from tests.support.tables import TableDecoder

rank_in = numba.njit(lambda address, item: rank(address, item))


def walk(trie, level=0, parent=0):
    """Each item's SID, read back by following edges."""
    edges = trie.levels[level]
    for node in range(edges.offsets[parent], edges.offsets[parent + 1]):
        below = list(walk(trie, level + 1, node)) if len(edges.starts) else [trie.tails[node].tolist()]
        if len(edges.starts):
            assert edges.starts[node + 1] - edges.starts[node] == len(below)
        if len(edges.dense):
            assert edges.dense[parent, edges.codes[node]] == node
        yield from ([int(edges.codes[node]), *rest] for rest in below)


@given(st.integers(0, 999), st.sampled_from([2, 9, 256, 300, 151_936]), st.integers(1, 9), st.booleans())
def test_holds_every_sid_in_stable_order(seed, vocab_size, depth, ragged):
    random = np.random.default_rng(seed)
    sids = random.choice(random.integers(0, vocab_size, 6), (random.integers(0, 200), depth))
    if ragged:
        sids[np.arange(depth) >= random.integers(1, depth + 1, (len(sids), 1))] = -1
    trie, order = build_trie(sids, vocab_size)
    assert order.tolist() == sorted(range(len(sids)), key=lambda row: sids[row].tolist())
    assert list(walk(trie)) == sids[order].tolist()


def test_chains_are_not_stored_as_nodes():
    trie, _ = build_trie(np.random.default_rng(0).integers(0, 256, (20_000, 8)), 256)
    assert (len(trie.levels), trie.tails.shape, trie.tails.dtype) == (3, (20_000, 5), np.uint8)


def test_a_crowd_under_one_prefix_keeps_its_levels():
    sids = np.random.default_rng(0).integers(0, 2048, (20_000, 4))
    sids[:100, :2] = 7
    assert len(build_trie(sids, 2048)[0].levels) == 3


def test_dense_tables_keep_to_their_budget():
    sids = np.random.default_rng(0).integers(0, 16, (20_000, 4))
    levels = build_trie(sids, 16, dense_bytes=4 * (16 + 16 * 16))[0].levels
    assert [level.dense.shape for level in levels] == [(1, 16), (16, 16), (0, 0), (0, 0)]


@pytest.mark.parametrize(
    ("sids", "message"),
    [
        ([(0, 1), (1, 10)], "row 1 has a wrong code at level 1"),
        ([(0, -2)], "row 0 has a wrong code at level 1"),
        ([(-1, -1)], "row 0 has a wrong code at level 0"),
        ([(0, -1, 2)], "row 0 has a wrong code at level 2"),
        ([(0, 1), (1,)], "pad the short ones"),
        ([(0.5, 1)], "whole numbers"),
    ],
)
def test_wrong_sids_are_refused(sids, message):
    with pytest.raises(InvalidInput, match=message):
        build_trie(sids, 10)


@pytest.fixture
def saved(tmp_path):
    trie, _ = build_trie(np.random.default_rng(0).integers(0, 8, (60, 6)), 8)
    trie.save(tmp_path / "trie")
    return trie, tmp_path / "trie"


def test_a_saved_trie_is_mapped_back(saved):
    trie, path = saved
    loaded = Trie.load(path)
    assert list(walk(loaded)) == list(walk(trie))
    assert not loaded.tails.flags.owndata


def test_the_first_releases_trie_is_the_one_that_is_built_today():
    built, _ = build_trie([[1, 2, 3], [1, 2, 4], [5, 6, 7], [0, 7, -1]], vocab_size=8)
    assert list(walk(Trie.load(Path(__file__).parents[1] / "fixtures/trie-1"))) == list(walk(built))


def test_a_changed_file_fails_its_checksum(saved):
    file = saved[1] / "trie.codes.1.npy"
    file.write_bytes(file.read_bytes()[:-1] + b"\x09")
    with pytest.raises(Damaged, match="checksum"):
        Trie.load(saved[1])


def test_damage_behind_the_checksums_is_refused_or_harmless(saved):
    random, refused = np.random.default_rng(0), 0
    files = sorted(saved[1].glob("*.npy"))
    for _ in range(600):
        file = files[random.integers(len(files))]
        whole = file.read_bytes()
        damaged = bytearray(whole)
        damaged[random.integers(len(whole))] = random.choice([0, 1, 7, 45, 57, 127, 255])
        file.write_bytes(damaged if random.random() < 0.9 else damaged[: random.integers(len(whole))])
        try:
            trie = Trie.read(saved[1])
        except Damaged:
            refused += 1
        else:
            assert len(list(walk(trie))) == trie.size == 60
            if max(trie.vocab_sizes) <= 8:
                (result,) = beam_search(CpuKernel(trie), TableDecoder.random(6, 8), [Query(k=60)])
                assert set(result.items) <= set(range(60))
            del trie
        file.write_bytes(whole)
    assert refused > 300


@given(st.integers(0, 999), st.sampled_from([0, 1, 31, 32, 33, 500]))
def test_a_bitmap_counts_after_any_changes(seed, size):
    random = np.random.default_rng(seed)
    flags = random.random(size) < 0.5
    bitmap = Bitmap(flags)
    items, values = random.integers(-2, size + 3, 40), random.random(40) < 0.5
    bitmap.assign(items, values)
    for item, value in zip(items, values, strict=True):
        if 0 <= item < size:
            flags[item] = value
    assert bitmap.flags().tolist() == flags.tolist()
    assert [rank_in(bitmap.address, item) for item in range(size + 1)] == [0, *np.cumsum(flags)]
    assert bitmap.members().tolist() == np.flatnonzero(flags).tolist()
    assert bitmap.holds(np.arange(size)).tolist() == flags.tolist()
    assert (
        Bitmap.of(np.append(bitmap.members(), [-1, size]).repeat(2), size).words.tolist()
        == bitmap.words.tolist()
    )
    assert len(bitmap.without(Bitmap(np.arange(size) < 9))) == flags[9:].sum()
