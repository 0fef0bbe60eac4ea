"""Seeded simulations of whole experiments, judged by the functions that judge real ones."""

import numpy as np
import pytest
from scipy import stats

from espalier.experiments import statistics
from espalier.experiments.messages import ArmResult, Interval, Lift
from espalier.experiments.results import Measures, lifts_of
from espalier.experiments.statistics import Moments
from espalier.experiments.verdict import judge

LOOKS = 100


def simulate(rng, users, weights=(1, 1), lift=0.0, arriving=LOOKS, prices=1.0):
    """Users arrive over the first `arriving` looks, and go on acting to the end, each at a rate of their own.

    The busiest tenth of users do about half of everything. `lift` applies to the last arm.
    """
    arms = len(weights)
    arm = rng.choice(arms, users, p=np.divide(weights, sum(weights)))
    arrival = rng.uniform(0, arriving, users)
    rate = rng.lognormal(-0.85, 1.3, users) * np.where(arm == arms - 1, 1 + lift, 1) * (1 - arrival / LOOKS)

    def so_far(who, when, amounts):
        cells = np.bincount(arm[who] * LOOKS + when.astype(int), amounts, arms * LOOKS)
        return cells.reshape(arms, LOOKS).cumsum(axis=1)

    present = so_far(np.arange(users), arrival, np.ones(users))

    def measures(mean, *prices):
        who = np.repeat(np.arange(users), rng.poisson(mean * rate))
        when = np.sort(who * LOOKS + rng.uniform(arrival[who], LOOKS)) - who * LOOKS
        first = np.searchsorted(who, who)
        for amounts in np.ones(len(who)), *(rng.lognormal(3, spread, len(who)) for spread in prices):
            before = np.cumsum(amounts) - amounts
            before -= before[first]
            squared = (before + amounts) ** 2 - before**2
            yield Moments(present, so_far(who, when, amounts), so_far(who, when, squared))

    return Measures(*measures(3), *measures(2, prices))


def winners(measures):
    """Who wins at each look. No look is excused by its arms' sizes."""
    users, count = measures.clicks.users.tolist(), len(measures.clicks.users)
    lifts = [[None] * LOOKS] + [lifts_of(measures, arm) for arm in range(1, count)]
    purchases, value = measures.purchases.total.tolist(), measures.value.total.tolist()

    def arm(n, look):
        return ArmResult(
            str(n), 1, "", users[n][look], 0, 0, purchases[n][look], value[n][look], lifts[n][look]
        )

    return [judge([arm(n, look) for n in range(count)], True, False)[0] for look in range(LOOKS)]


def one_look(totals):
    totals = np.asarray(totals, float)
    return Moments(*np.array([[len(totals)], [totals.sum()], [(totals**2).sum()]]))


def test_over_1000_runs_of_equal_arms_with_100_looks_at_most_5_percent_ever_have_a_winner():
    rng, won, naive = np.random.default_rng(0), 0, 0
    for _ in range(1000):
        measures = simulate(rng, 3000)
        won += any(winners(measures))
        fixed = statistics.lift(*(Moments(*(sums[n] for sums in measures.purchases)) for n in (0, 1)), 1.96)
        naive += bool(((fixed.low > 0) | (fixed.high < 0)).any())
    print(f"{won} false winners; {naive} with a fixed-sample interval of purchases")
    assert won <= 50
    assert naive > 150  # So these runs would catch an interval that does not allow for looking.


@pytest.mark.parametrize(
    "shop",
    [
        {"users": 100},
        {"users": 1000, "arriving": 1},
        {"users": 3000, "weights": (97, 3), "prices": 2.5},
        {"users": 3000, "weights": (3, 97), "prices": 2.5},
        {"users": 3000, "weights": (1, 1, 1, 1)},
    ],
    ids=["few users", "no newcomers", "small arm, huge orders", "small control, huge orders", "four arms"],
)
def test_equal_arms_seldom_have_a_winner_in_harder_shops(shop):
    rng = np.random.default_rng(1)
    won = sum(any(winners(simulate(rng, **shop))) for _ in range(200))
    print(f"{won} false winners")
    assert won <= 10


@pytest.mark.parametrize(("lift", "winner"), [(0.1, "1"), (-0.1, "0")])
def test_a_real_lift_of_10_percent_is_found_and_covered_at_every_look(lift, winner):
    rng, runs, found, covered = np.random.default_rng(2), 20, 0, 0
    for _ in range(runs):
        measures = simulate(rng, 150_000, lift=lift)
        declared = winners(measures)
        assert set(declared) <= {None, winner}
        found += declared[-1] == winner
        intervals = [
            each for look in lifts_of(measures, 1) for each in (look.clicks, look.purchases, look.value)
        ]
        covered += all(
            (each.low is None or each.low <= lift) and (each.high is None or lift <= each.high)
            for each in intervals
        )
        assert all(each.high - each.low < 0.2 for each in intervals[-3:])
    print(f"found in {found} and always covered in {covered} of {runs}")
    assert min(found, covered) >= 0.9 * runs


def test_the_radius_is_the_papers():
    actions, alpha = np.array([10.0, 2000, 1e6]), 0.05
    rho2 = (-2 * np.log(alpha) + np.log(-2 * np.log(alpha) + 1)) / 2000
    mixed = actions * rho2 + 1
    of_the_mean = np.sqrt(2 * mixed / (actions**2 * rho2) * np.log(np.sqrt(mixed) / alpha))
    assert statistics.radius(actions, alpha) == pytest.approx(of_the_mean * np.sqrt(actions))


@pytest.mark.parametrize("sizes", [(500, 500), (5000, 50), (50, 5000)])
@pytest.mark.parametrize("huge", [0, 1])
def test_one_huge_order_proves_nothing(sizes, huge):
    rng = np.random.default_rng(3)
    totals = [rng.exponential(20, size) for size in sizes]
    totals[huge][0] = 1e9
    bounds = statistics.lift(*map(one_look, totals), 3.0)
    assert bounds.low < 0 and not bounds.high < 0


@pytest.mark.parametrize(
    ("control", "arm", "known"),
    [
        ([], [], ""),
        ([0] * 99, [0] * 99, ""),
        ([0.1] * 99, [0.1] * 99, "estimate"),
        ([1, 2], [50, 60], "estimate"),
        ([0] * 99, [0] * 98 + [1], "low"),
        ([0] * 98 + [1], [0] * 99, "estimate low"),
        ([0] * 98 + [1], [0] * 97 + [1, 1], "estimate low"),
    ],
)
def test_little_evidence_gives_no_bound_or_a_wide_one(control, arm, known):
    bounds = statistics.lift(one_look(control), one_look(arm), 3.0)
    assert [name for name, part in bounds._asdict().items() if np.isfinite(part)] == known.split()
    assert not (bounds.low >= 0 or bounds.high <= 0)


def test_an_arm_can_beat_a_control_that_sold_nothing():
    bounds = statistics.lift(one_look([0] * 200), one_look([0, 1] * 100), 4.0)
    assert bounds.low > 0 and np.isnan(bounds.estimate) and np.isnan(bounds.high)


@pytest.mark.parametrize("first", range(5130, 5200, 7))
def test_balance_is_a_chi_square_test(first):
    users, weights = np.array([first, 3000, 7000 - first], float), np.array([5.0, 3, 2])
    assert statistics.is_balanced(users, weights) == (stats.chisquare(users, weights * 1000).pvalue >= 0.001)


@pytest.mark.parametrize(
    ("users", "balanced"), [((0, 0), True), ((1, 1), True), ((9, 0), True), ((0, 30), False)]
)
def test_balance_is_exact_for_a_few_users(users, balanced):
    assert statistics.is_balanced(np.array(users, float), np.array([99.0, 1])) == balanced


UP, DOWN, FLAT = Interval(0.1, 0.05, 0.15), Interval(-0.1, -0.15, -0.05), Interval(0.01, -0.1, 0.1)


@pytest.mark.parametrize(
    ("lifts", "winner", "words"),
    [
        ([(FLAT, UP, FLAT)], "b", "b wins: it has 10.0% more purchases per user than a."),
        ([(DOWN, FLAT, UP)], "b", "10.0% more value"),
        ([(UP, DOWN, DOWN)], "a", "a wins: b has 10.0% fewer purchases and 10.0% less value per user."),
        ([(UP, FLAT, FLAT)], None, "more clicks on b than on a, but only purchases and value decide"),
        ([(DOWN, FLAT, FLAT)], None, "No winner yet: the differences in purchases and value may be chance."),
        ([(FLAT, UP, DOWN)], None, "b has 10.0% more purchases and 10.0% less value per user than a."),
        ([(FLAT, DOWN, FLAT), (FLAT, FLAT, FLAT)], None, "For c, the difference may be chance."),
        ([(FLAT, DOWN, FLAT), (FLAT, FLAT, DOWN)], "a", "and c has 10.0% less value"),
        ([(FLAT, UP, FLAT), (FLAT, FLAT, FLAT)], "b", "b wins"),
        ([(FLAT, UP, UP), (FLAT, UP, UP)], "c", "b also beat a, and may be as good as c."),
    ],
)
def test_the_verdict(lifts, winner, words):
    arms = [
        ArmResult("abc"[n], 1, "", 100, 100, 10, 10, 100.0 + n, lift and Lift(*lift))
        for n, lift in enumerate([None, *lifts])
    ]
    found, verdict = judge(arms, True, False)
    assert found == winner and words in verdict
    assert judge(arms, False, False)[0] is None
    assert "yet" not in judge(arms, True, True)[1]
