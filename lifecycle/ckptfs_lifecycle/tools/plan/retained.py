"""How many checkpoints a policy keeps of a run that saves at a steady pace."""

import math

from ckptfs.config.retention import ALL, ROUND_BITS, Policy
from ckptfs.text.units import DAY, HOUR
from ckptfs_lifecycle.checkpoints.policy import NEVER_THINNED

_PERIODS = {"keep_hourly": HOUR, "keep_daily": DAY, "keep_weekly": 7 * DAY, "keep_monthly": 30 * DAY}


def retained(policy: Policy, saves: int, interval: float, size: float, steps_per_save: int = 1) -> int:
    """Count what is kept of `saves` saves. This errs high: it assumes no other rule keeps the best.

    `plan_prune` would say the same, but a long run has millions of saves. Here save 0 is the newest, and
    it falls at the end of an hour, a day, a week and a month.
    """
    count = _selected(policy, saves, interval, steps_per_save) if policy.selects else saves
    if policy.max_size is not None:
        count = min(count, int(policy.max_size // size))
    return max(1, count)


def rounded(policy: Policy, saves: int, interval: float, size: float, steps_per_save: int = 1) -> int:
    """Count those of the kept saves that are old enough to be rounded."""
    young = min(saves, int((policy.round_optimizer_after or 0) // interval) + 1)
    kept, exact = (retained(policy, count, interval, size, steps_per_save) for count in (saves, young))
    return max(0, kept - max(NEVER_THINNED, exact))


def rounded_share(policy: Policy) -> float:
    """Return a rounded checkpoint's stored size over an exact one's, as benchmarks/rounding.py measures it.

    That is for Adam in mixed precision. Each bit that the two moments keep costs the same.
    """
    return min(1.0, 0.41 + 0.027 * (policy.round_bits or ROUND_BITS)) - 0.21 * policy.round_masters


def _selected(policy: Policy, saves: int, interval: float, steps_per_save: int) -> int:
    def limit(count: int) -> int:
        return saves if count == ALL else min(count, saves)

    recent = max(1, limit(policy.keep_last), limit(int(policy.keep_within // interval) + 1))
    older = set[int]()
    for rule, period in _PERIODS.items():
        count = limit(getattr(policy, rule))
        if period <= interval:  # Each save has a period to itself.
            recent = max(recent, count)
        else:
            count = min(count, math.ceil(saves * interval / period))
            older |= {math.ceil(back * period / interval) for back in range(count)}
    older = {save for save in older if recent <= save < saves}
    milestones = 0
    if policy.keep_every:
        stride = policy.keep_every // math.gcd(policy.keep_every, steps_per_save)
        milestones = (saves - recent) // stride
        older = {save for save in older if (saves - save) % stride}
    return min(saves, recent + len(older) + milestones + limit(policy.keep_best))
