"""Recovery objectives: how much work may be lost (RPO), and how long a restore may take (RTO)."""

from typing import NamedTuple

from ckptfs.config.settings import Settings
from ckptfs.text.units import HOUR, MINUTE


class Objectives(NamedTuple):
    """In seconds. None is no objective."""

    rpo: float | None = None
    rto: float | None = None


TIERS: dict[str, Objectives] = {
    "bronze": Objectives(HOUR, 24 * HOUR),
    "silver": Objectives(30 * MINUTE, 8 * HOUR),
    "gold": Objectives(15 * MINUTE, 4 * HOUR),
    "platinum": Objectives(5 * MINUTE, 30 * MINUTE),
    "active": Objectives(MINUTE, 5 * MINUTE),
}
"""From the loosest to the strictest."""


def objectives_of(settings: Settings) -> Objectives:
    """Return the tier's objectives, overridden by `rpo` and `rto` where those are set."""
    tier = TIERS[settings.tier] if settings.tier else Objectives()
    return Objectives(settings.rpo or tier.rpo, settings.rto or tier.rto)


def tier_reached(rpo: float, rto: float) -> str | None:
    """Return the strictest tier that a recovery point and a recovery time, in seconds, both meet."""
    met = (
        name for name, most in reversed(TIERS.items()) if rpo <= (most.rpo or 0) and rto <= (most.rto or 0)
    )
    return next(met, None)
