"""Intervals that hold however often they are looked at, and the check of the arms' sizes.

The unit is the user. Every function takes arrays of any one shape, such as [looks] or [runs, looks].
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import special

Numbers: TypeAlias = NDArray[np.float64]

ALPHA = 0.05  # The chance that any interval of an experiment ever misses its true lift.
IMBALANCE_P = 0.001
LEAST_USERS = 20  # In each of two arms. The intervals are asymptotic, so fewer get none.
_TIGHTEST_AT = 2_000  # Clicks or purchases. It takes at least so many to show a lift of 15%.
_LEAST_EXPECTED = 5  # Users in an arm, below which the chi-square distribution is a poor fit.


class Moments(NamedTuple):
    """One measure in one arm: how many users there are, the sum of their totals, and of those squared."""

    users: Numbers
    total: Numbers
    squares: Numbers


class Bounds(NamedTuple):
    """A relative lift, where 0.1 is +10%. Each part is NaN where it cannot be said."""

    estimate: Numbers
    low: Numbers
    high: Numbers


def radius(actions: Numbers, alpha: float) -> Numbers:
    """The half-width, in standard errors, of the asymptotic confidence sequence of arXiv 2103.06476.

    Its clock is the count of clicks or purchases, not of users. Users go on acting after they arrive, so
    evidence grows, and must be paid for, even while no new user comes.
    """
    log_alpha = -2 * math.log(alpha)
    tuning = (log_alpha + math.log(log_alpha + 1)) / _TIGHTEST_AT
    clock = np.maximum(actions, 1) * tuning
    return np.asarray(np.sqrt((1 + 1 / clock) * (np.log1p(clock) + log_alpha)))


def lift(control: Moments, arm: Moments, errors: Numbers | float) -> Bounds:
    """Every ratio r for which mean(arm) - r mean(control) is within `errors` standard errors of 0.

    That is Fieller's interval. The usual one, around the ratio's logarithm, lets one huge order make a
    winner. The error is the larger of two, since each fails when the arms' sizes differ. The arms' own
    variances are too low if the small arm has had no rare big spender yet, and the pooled one if it has.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        base, mean = control.total / control.users, arm.total / arm.users
        reach = np.square(errors)
        base_noise = reach * _variance(control) / control.users
        noise = reach * _variance(arm) / arm.users
        low, high = _ratios(base**2 - base_noise, base * mean, mean**2 - noise)

        # If the arm scales every user's total by r, the difference has r times the pooled variance.
        pooled = _variance(Moments(*(ours + theirs for ours, theirs in zip(control, arm, strict=True))))
        pooled_noise = reach * pooled * (1 / control.users + 1 / arm.users)
        pooled_low, pooled_high = _ratios(base**2, base * mean + pooled_noise / 2, mean**2)

        known = (np.minimum(control.users, arm.users) >= LEAST_USERS) & (pooled > 0)
        low = np.where(known, np.minimum(low, pooled_low), np.nan)
        high = np.where(known, np.maximum(high, pooled_high), np.nan)
        return Bounds(
            *(np.where(np.isfinite(ratio), ratio - 1, np.nan) for ratio in (mean / base, low, high))
        )


def is_balanced(users: Numbers, weights: Numbers) -> bool:
    """Whether arms of these sizes, [arms], could have come from these weights."""
    shares, everyone = weights / weights.sum(), int(users.sum())
    expected = shares * everyone
    if expected.min() >= _LEAST_EXPECTED:
        return bool(special.chdtrc(len(users) - 1, ((users - expected) ** 2 / expected).sum()) >= IMBALANCE_P)
    tails = special.bdtr(users, everyone, shares), special.bdtrc(users - 1, everyone, shares)
    return bool(2 * len(users) * np.min(tails) >= IMBALANCE_P)


def _variance(of: Moments) -> Numbers:
    spread = of.squares - of.total**2 / of.users
    # Where all totals are equal, what is left is rounding.
    return np.where(spread > 1e-12 * of.squares, spread, 0) / (of.users - 1)


def _ratios(a: Numbers, b: Numbers, c: Numbers) -> tuple[Numbers, Numbers]:
    """The least and greatest r >= 0 with a r² - 2 b r + c <= 0, for b >= 0. Either may be infinite."""
    far = b + np.sqrt(np.maximum(b**2 - a * c, 0))
    return np.where(c > 0, c / far, 0), np.where(a > 0, far / a, np.inf)
