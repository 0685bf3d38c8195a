# ruff: noqa: RUF001
"""Every figure of a plan, in the order in which they are worked out.

A formula needs the inputs and figures that its function names. Of two for one figure, the first that has
all it needs is used, and none if the figure was given. A test checks each text against its function.
"""

import inspect
from collections.abc import Callable
from math import ceil, inf, sqrt
from typing import Any, NamedTuple

from ckptfs.text.units import DAY, HOUR
from ckptfs_lifecycle.monitor.objectives import tier_reached
from ckptfs_lifecycle.tools.plan.retained import retained, rounded, rounded_share

MONTH = 730 * HOUR


class Formula(NamedTuple):
    name: str
    unit: str
    text: str
    function: Callable[..., Any]

    @property
    def needs(self) -> list[str]:
        return list(inspect.signature(self.function).parameters)


def _daly(young: float, mtbf: float, save_time: float) -> float:
    if save_time >= 2 * mtbf:
        return mtbf
    return young * (1 + young / (6 * mtbf) + (young / (6 * mtbf)) ** 2) - save_time


def _catch_up(outage: float, upload_time: float, interval: float) -> float:
    return outage * upload_time / (interval - upload_time) if upload_time < interval else inf


def _tier(rpo: float, rto: float) -> str:
    return tier_reached(rpo, rto) or "none"


# fmt: off
SECTIONS: dict[str, list[Formula]] = {
    "How often to save": [
        Formula("size", "bytes", "parameters × bytes_per_parameter",
                lambda parameters, bytes_per_parameter: parameters * bytes_per_parameter),
        Formula("shard", "bytes", "size / nodes",
                lambda size, nodes: size / nodes),
        Formula("save_time", "seconds", "shard / disk_speed",
                lambda shard, disk_speed: shard / disk_speed),
        Formula("save_time", "seconds", "size / disk_speed",
                lambda size, disk_speed: size / disk_speed),
        Formula("young", "seconds", "√(2 × save_time × mtbf)",
                lambda save_time, mtbf: sqrt(2 * save_time * mtbf)),
        Formula("daly", "seconds", "young × (1 + young / (6 × mtbf) + (young / (6 × mtbf))²) - save_time",
                _daly),
        Formula("best_interval", "seconds", "daly + save_time",
                lambda daly, save_time: daly + save_time),
        Formula("interval", "seconds", "best_interval",
                lambda best_interval: best_interval),
    ],
    "Uploads": [
        Formula("upload_time", "seconds", "shard × ratio / bandwidth",
                lambda shard, ratio, bandwidth: shard * ratio / bandwidth),
        Formula("upload_time", "seconds", "size × ratio / bandwidth",
                lambda size, ratio, bandwidth: size * ratio / bandwidth),
        Formula("total_bandwidth", "rate", "nodes × bandwidth",
                lambda nodes, bandwidth: nodes * bandwidth),
        Formula("bandwidth_needed", "rate", "shard × ratio / interval",
                lambda shard, ratio, interval: shard * ratio / interval),
        Formula("bandwidth_needed", "rate", "size × ratio / interval",
                lambda size, ratio, interval: size * ratio / interval),
        Formula("keeps_up", "switch", "upload_time ≤ interval",
                lambda upload_time, interval: upload_time <= interval),
        Formula("queue_time", "seconds", "0 if keeps_up else upload_time",
                lambda keeps_up, upload_time: 0 if keeps_up else upload_time),
        Formula("outage_disk", "bytes", "shard × (⌈(outage + upload_time) / interval⌉ + 1)",
                lambda shard, outage, upload_time, interval:
                shard * (ceil((outage + upload_time) / interval) + 1)),
        Formula("outage_disk", "bytes", "shard × (⌈outage / interval⌉ + 1)",
                lambda shard, outage, interval: shard * (ceil(outage / interval) + 1)),
        Formula("outage_disk", "bytes", "size × (⌈(outage + upload_time) / interval⌉ + 1)",
                lambda size, outage, upload_time, interval:
                size * (ceil((outage + upload_time) / interval) + 1)),
        Formula("outage_disk", "bytes", "size × (⌈outage / interval⌉ + 1)",
                lambda size, outage, interval: size * (ceil(outage / interval) + 1)),
        Formula("catch_up_time", "seconds", "outage × upload_time / (interval - upload_time)",
                _catch_up),
    ],
    "Objectives": [
        Formula("restore_time", "seconds", "shard × ratio / bandwidth",
                lambda shard, ratio, bandwidth: shard * ratio / bandwidth),
        Formula("restore_time", "seconds", "size × ratio / bandwidth",
                lambda size, ratio, bandwidth: size * ratio / bandwidth),
        Formula("rpo", "seconds", "interval + save_time + queue_time + upload_time",
                lambda interval, save_time, queue_time, upload_time:
                interval + save_time + queue_time + upload_time),
        Formula("rto", "seconds", "restart + restore_time",
                lambda restart, restore_time: restart + restore_time),
        Formula("tier", "text", "the best that allows rpo and rto",
                _tier),
    ],
    "Cost of stalls and failures": [
        Formula("cost_per_hour", "dollars", "gpus × gpu_price",
                lambda gpus, gpu_price: gpus * gpu_price),
        Formula("lost_work", "seconds", "(interval + queue_time) / 2 + upload_time",
                lambda interval, queue_time, upload_time: (interval + queue_time) / 2 + upload_time),
        Formula("lost_work", "seconds", "interval / 2",
                lambda interval: interval / 2),
        Formula("downtime", "seconds", "rto",
                lambda rto: rto),
        Formula("downtime", "seconds", "restart",
                lambda restart: restart),
        Formula("stalls_per_day", "dollars", "24 × cost_per_hour × save_time / interval",
                lambda cost_per_hour, save_time, interval: DAY / HOUR * cost_per_hour * save_time / interval),
        Formula("lost_work_per_day", "dollars", "24 × cost_per_hour × lost_work / mtbf",
                lambda cost_per_hour, lost_work, mtbf: DAY / HOUR * cost_per_hour * lost_work / mtbf),
        Formula("restarts_per_day", "dollars", "24 × cost_per_hour × downtime / mtbf",
                lambda cost_per_hour, downtime, mtbf: DAY / HOUR * cost_per_hour * downtime / mtbf),
        Formula("waste", "share", "save_time / interval + (lost_work + downtime) / mtbf",
                lambda save_time, interval, lost_work, downtime, mtbf:
                save_time / interval + (lost_work + downtime) / mtbf),
        Formula("waste_per_day", "dollars", "24 × cost_per_hour × waste",
                lambda cost_per_hour, waste: DAY / HOUR * cost_per_hour * waste),
    ],
    "Storage": [
        Formula("saves", "count", "⌈duration / interval⌉",
                lambda duration, interval: ceil(duration / interval)),
        Formula("kept", "count", "what policy keeps of saves",
                lambda policy, saves, interval, size, steps_per_save:
                retained(policy, saves, interval, size, int(steps_per_save))),
        Formula("rounded", "count", "what policy rounds of kept",
                lambda policy, saves, interval, size, steps_per_save:
                rounded(policy, saves, interval, size, int(steps_per_save))),
        Formula("rounded_share", "number", "what policy leaves of a checkpoint in mixed precision",
                rounded_share),
        Formula("stored", "bytes",
                "(min(saves, kept + ⌈grace / interval⌉) - rounded + rounded × rounded_share "
                "+ min(rounded, ⌈grace / interval⌉)) × size × ratio",
                lambda saves, kept, grace, interval, rounded, rounded_share, size, ratio:
                (min(saves, kept + ceil(grace / interval)) - rounded + rounded * rounded_share
                 + min(rounded, ceil(grace / interval))) * size * ratio),
        Formula("stored", "bytes", "min(saves, kept + ⌈grace / interval⌉) × size × ratio",
                lambda saves, kept, grace, interval, size, ratio:
                min(saves, kept + ceil(grace / interval)) * size * ratio),
        Formula("storage_per_month", "dollars", "copies × stored / GB × storage_price",
                lambda copies, stored, storage_price: copies * stored / 1e9 * storage_price),
    ],
    "Standby": [
        Formula("standby_gpus", "count", "gpus",
                lambda gpus: gpus),
        Formula("standby_price", "dollars", "gpu_price",
                lambda gpu_price: gpu_price),
        Formula("hot_per_month", "dollars", "730 × standby_gpus × standby_price",
                lambda standby_gpus, standby_price: MONTH / HOUR * standby_gpus * standby_price),
        Formula("hot_rto", "seconds", "min(rto, lease_time + save_time)",
                lambda rto, lease_time, save_time: min(rto, lease_time + save_time)),
        Formula("hot_tier", "text", "the best that allows rpo and hot_rto",
                lambda rpo, hot_rto: _tier(rpo, hot_rto)),
        Formula("hot_saves_per_month", "dollars", "730 × cost_per_hour × (rto - hot_rto) / mtbf",
                lambda cost_per_hour, rto, hot_rto, mtbf:
                MONTH / HOUR * cost_per_hour * (rto - hot_rto) / mtbf),
        Formula("warm_per_month", "dollars", "730 × nodes × warm_price",
                lambda nodes, warm_price: MONTH / HOUR * nodes * warm_price),
        Formula("warm_per_month", "dollars", "730 × warm_price",
                lambda warm_price: MONTH / HOUR * warm_price),
        Formula("warm_rto", "seconds", "min(rto, restart + save_time)",
                lambda rto, restart, save_time: min(rto, restart + save_time)),
        Formula("warm_tier", "text", "the best that allows rpo and warm_rto",
                lambda rpo, warm_rto: _tier(rpo, warm_rto)),
        Formula("warm_saves_per_month", "dollars", "730 × cost_per_hour × (rto - warm_rto) / mtbf",
                lambda cost_per_hour, rto, warm_rto, mtbf:
                MONTH / HOUR * cost_per_hour * (rto - warm_rto) / mtbf),
    ],
}
# fmt: on
