"""Every bound is checked against float64 arithmetic on the rows that are scored."""

import os
import subprocess
import sys
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from espalier.errors import Damaged
from espalier.models.heads import dense, vectors, x86
from espalier.models.heads.dense import Groups, Head, OutputLayer
from espalier.models.heads.fitting import fit_clusters, fit_int8
from espalier.models.heads.int8 import Int8Head
from espalier.models.heads.tiles import Tiles, X86Tiles, quantize

ROWS, WIDTH, EPSILON = 3000, 72, 0.05
ALWAYS = torch.tensor([0, 7, 2999])
BOUNDED = ["euclidean", "spherical", "int8", "int8-tensors"]
needs_avx2 = pytest.mark.skipif(not vectors.AVX2, reason="no AVX2")


def normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@cache
def layer_of(shape):
    noise, bias = normal(0, ROWS, WIDTH), normal(1, ROWS)
    if shape == "clustered":
        return OutputLayer(normal(2, 60, WIDTH).repeat(50, 1) + 0.03 * noise, 0.1 * bias)
    if shape == "skewed":  # Like a language model's: a common offset, outlying dimensions, unequal norms.
        return OutputLayer((noise * normal(3, WIDTH).exp() * normal(4, ROWS, 1).exp() + 5) / 20, 3 * bias)
    if shape == "scattered":
        return OutputLayer(noise, bias)
    return OutputLayer(torch.ones(ROWS, WIDTH), torch.zeros(ROWS))


def usual_states(seed, count):
    return normal(seed, count, WIDTH) * torch.logspace(0, -2, WIDTH) + 0.5


@cache
def head_of(name, shape):
    layer = layer_of(shape)
    if not name.startswith("int8"):
        return fit_clusters(layer, ALWAYS, EPSILON, 80, spherical=name == "spherical")
    with pytest.MonkeyPatch.context() as patch:
        if name == "int8-tensors":
            patch.setattr(vectors, "AVX2", False)
        return fit_int8(layer, ALWAYS, EPSILON, usual_states(5, 400))


def true_logits(layer, states):
    return states.double() @ layer.weight.double().T + layer.bias


@st.composite
def any_states(draw, layer):
    """Usual states, and ones far from those: any size, along a row, along an axis, or of one sign."""
    seed = draw(st.integers(0, 2**31))
    row = layer.weight[seed % ROWS]
    states = torch.stack([*usual_states(seed, 2), *normal(seed, 2, WIDTH), row, row - layer.weight.mean(0)])
    states = torch.cat([states, torch.eye(WIDTH)[seed % WIDTH, None], row.sign()[None]])
    return states * draw(st.sampled_from([0, 1e-30, 1e-3, 0.3, 1, 1, -1, 4, -30, 1e4, 1e12]))


@pytest.mark.parametrize("shape", ["clustered", "skewed", "equal"])
@pytest.mark.parametrize("name", BOUNDED)
@settings(max_examples=30)
@given(data=st.data())
def test_no_bound_or_certificate_is_violated(name, shape, data):
    head = head_of(name, shape)
    states = data.draw(any_states(head.layer))
    logits = true_logits(head.layer, states)

    # The bounds include their allowance, so they get no slack here.
    index = (head.groups + 1).expand_as(logits)
    tops = logits.new_full((len(states), len(head.sizes) + 1), -torch.inf).scatter_reduce(
        1, index, logits, "amax"
    )
    masses = torch.zeros_like(tops).scatter_add(1, index, (logits - tops.gather(1, index)).exp()).log() + tops
    bounds = head.bounds(states)
    assert (bounds.ceiling >= tops[:, 1:]).all()
    assert (bounds.low <= masses[:, 1:]).all()
    assert (bounds.high >= masses[:, 1:]).all()

    # Opened rows are rounded as the dense head's are.
    rounding = 1e-6 * (1 + (states.abs() @ head.layer.weight.abs().T + head.layer.bias.abs()).amax(1))
    partition = head.log_partition(states)
    assert (partition.low - rounding <= logits.logsumexp(1)).all()
    assert (partition.high + rounding >= logits.logsumexp(1)).all()
    assert (partition.high - partition.low <= EPSILON).all()
    top = head.top_k(states, 10)
    assert all(len(set(rows)) == 10 for rows in top.rows.tolist())
    assert ((logits.gather(1, top.rows) - logits.topk(10).values).abs() <= 2 * rounding[:, None]).all()


@pytest.mark.parametrize("name", ["euclidean", "spherical"])
def test_rows_that_really_cluster_are_mostly_left_closed(name):
    head, states = head_of(name, "clustered"), normal(9, 50, WIDTH)
    for result in (head.log_partition(states), head.top_k(states, 10)):
        assert not result.fell_back.any()
        assert result.opened.double().mean() < 0.2 * ROWS


def test_int8_prunes_where_clusters_fall_back():
    states = usual_states(9, 50)
    assert head_of("euclidean", "scattered").log_partition(states).fell_back.all()
    partition = head_of("int8", "scattered").log_partition(states)
    assert not partition.fell_back.any()
    assert partition.opened.double().mean() < 0.3 * ROWS


@pytest.mark.parametrize("name", ["euclidean", "int8"])
def test_a_state_gets_the_same_interval_in_any_batch(name):
    head, states = head_of(name, "clustered"), usual_states(3, 9)
    together = head.log_partition(states)
    assert (together.high > together.low).any()
    for i, state in enumerate(states):
        alone = head.log_partition(state[None])
        assert alone.opened == together.opened[i]
        assert float(alone.low) == pytest.approx(float(together.low[i]), abs=1e-4)


@pytest.mark.parametrize("name", BOUNDED)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
def test_a_state_too_large_to_bound_gets_the_dense_answer(name, bad):
    head, states = head_of(name, "skewed"), usual_states(3, 3)
    states[1, 4] = bad
    partition, exact = head.log_partition(states), Head(head.layer).log_partition(states)
    torch.testing.assert_close(partition.low, exact.low, atol=EPSILON, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("kernel", [True, False])
@pytest.mark.parametrize("count", [1, 17, 70])
def test_the_mass_of_chosen_groups(count, kernel, monkeypatch):
    """Groups of 1 to 1,500 scattered rows, and one of none."""
    monkeypatch.setattr(dense, "_has_kernel", lambda _: kernel)
    layer, states = layer_of("skewed"), normal(0, count, WIDTH) * 3
    labels = torch.bucketize(normal(1, ROWS).argsort(), torch.tensor([0, 7, 7, 15, 143, 272, 1499]))
    chosen, logits = normal(2, count, 8) > 0.5, true_logits(layer, states)
    masses = torch.from_numpy(Groups(layer, labels).log_mass(states, chosen.numpy()))
    expected = logits.masked_fill(~chosen[:, labels], -torch.inf).logsumexp(1)
    torch.testing.assert_close(masses, expected, atol=1e-4, rtol=1e-5)
    whole = Head(layer).log_partition(states).low
    torch.testing.assert_close(whole, logits.logsumexp(1).float(), atol=1e-4, rtol=1e-5)


@needs_avx2
@pytest.mark.parametrize("count", [1, 6, 33])
def test_the_kernels_sixteen_bit_sums_never_overflow(count):
    """Each tile is one vector many times, and meets itself and its negative: the largest possible sums."""
    signs, spikes = normal(0, 8, 192).sign(), (torch.arange(192) % 64 < torch.arange(1, 9)[:, None]).float()
    points = torch.cat([signs.abs()[:1], spikes, signs, normal(1, 4, 192)])
    codes, scales, _ = quantize(points.repeat_interleave(x86.TILE, 0))
    states = quantize(torch.stack([points, -points], 1).flatten(0, 1)[:count])[:2]
    stored = codes, scales, normal(2, len(codes)) * 20
    (top, mass), (true_top, true_mass) = X86Tiles(*stored).reduce(*states), Tiles(*stored).reduce(*states)
    torch.testing.assert_close(top, true_top, atol=1e-4, rtol=0)
    assert (mass >= true_mass).all()
    assert (mass <= true_mass + x86.EXCESS).all()


@pytest.mark.skipif(not vectors.AVX512, reason="the tests above have run the AVX2 kernels")
@pytest.mark.parametrize("features", ["+avx2,+fma", "+avx2,+fma,+avx512f,+avx512bw"])
def test_the_kernels_are_right_when_built_for_older_processors(features):
    older = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features}
    chosen = ["-k", "sixteen_bit or mass_of_chosen"]
    subprocess.run([sys.executable, "-m", "pytest", __file__, *chosen], env=os.environ | older, check=True)


@pytest.mark.parametrize("name", ["codes", "scales", "offsets", "basis"])
def test_stored_arrays_that_the_kernel_would_overrun_are_refused(name):
    head = head_of("int8", "scattered")
    stored = head.tensors()
    Int8Head(head.layer, EPSILON, **stored)
    stored[name] = stored[name][..., :-1]
    with pytest.raises(Damaged, match="do not fit"):
        Int8Head(head.layer, EPSILON, **stored)
