"""Whether an experiment has a winner, and that in plain words.

Only purchases and value decide. Clicks are counted on the experiment's own pages, so an arm can gain them
by drawing shoppers from elsewhere in the shop, and sell nothing more.
"""

from collections.abc import Sequence

from espalier.experiments.messages import ArmResult, Interval, Lift
from espalier.experiments.statistics import LEAST_USERS

_DECIDING = ("purchases", "value")


def judge(arms: Sequence[ArmResult], balanced: bool, stopped: bool) -> tuple[str | None, str]:
    """The winner, if there is one, and the verdict. The first arm is the control."""
    control = arms[0].name
    lifts = {arm.name: arm.lift for arm in arms if arm.lift}
    if not balanced:
        return None, (
            "No winner: the arms' sizes do not fit their weights, so these figures cannot be trusted. "
            "Look for something that loses or merges the users of one arm."
        )
    better = [name for name, lift in lifts.items() if _gains(lift) and not _losses(lift)]
    worse = [name for name, lift in lifts.items() if _losses(lift) and not _gains(lift)]
    if better:
        # With a shared control, the totals per user are in the order of the lifts, and are always known.
        winners = (arm for arm in arms if arm.name in better)
        best = max(winners, key=lambda arm: (arm.value / arm.users, arm.purchases / arm.users)).name
        words = [f"{best} wins: it has {_differences(lifts[best])} per user than {control}."]
        if rivals := [name for name in better if name != best]:
            words.append(f"{' and '.join(rivals)} also beat {control}, and may be as good as {best}.")
        return best, " ".join(words)
    if len(worse) == len(lifts):
        losers = ", and ".join(f"{name} has {_differences(lifts[name])} per user" for name in worse)
        return control, f"{control} wins: {losers}."
    return None, f"{'No winner' if stopped else 'No winner yet'}: {_why_undecided(arms, lifts)}"


def _why_undecided(arms: Sequence[ArmResult], lifts: dict[str, Lift]) -> str:
    control = arms[0].name
    differing = {name: lift for name, lift in lifts.items() if _gains(lift) or _losses(lift)}
    if differing:
        found = (f"{name} has {_differences(lift)} per user" for name, lift in differing.items())
        words = [f"{', and '.join(found)} than {control}."]
        if undecided := [name for name in lifts if name not in differing]:
            words.append(f"For {' and '.join(undecided)}, the difference may be chance.")
    elif min(arm.users for arm in arms) < LEAST_USERS:
        words = [f"each arm needs at least {LEAST_USERS} users."]
    elif not any(arm.purchases for arm in arms):
        words = ["no user has made a purchase."]
    else:
        words = ["the differences in purchases and value may be chance."]
    if clicked := [name for name, lift in lifts.items() if _is_up(lift.clicks)]:
        words.append(
            f"There are more clicks on {' and '.join(clicked)} than on {control}, but only purchases and "
            "value decide, since clicks may just move sales from elsewhere in the shop."
        )
    return " ".join(words)


def _is_up(interval: Interval) -> bool:
    return interval.low is not None and interval.low > 0


def _is_down(interval: Interval) -> bool:
    return interval.high is not None and interval.high < 0


def _gains(lift: Lift) -> list[str]:
    return [measure for measure in _DECIDING if _is_up(getattr(lift, measure))]


def _losses(lift: Lift) -> list[str]:
    return [measure for measure in _DECIDING if _is_down(getattr(lift, measure))]


def _differences(lift: Lift) -> str:
    """Such as "12% more purchases and 9% less value"."""
    words = []
    for measure in _gains(lift) + _losses(lift):
        interval = getattr(lift, measure)
        size = "" if interval.estimate is None else f"{abs(interval.estimate):.1%} "
        direction = "more" if _is_up(interval) else "fewer" if measure == "purchases" else "less"
        words.append(f"{size}{direction} {measure}")
    return " and ".join(words)
