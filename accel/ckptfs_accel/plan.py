"""Chooses a chunk's codec from samples. All back ends follow this plan, so all write the same bytes."""

from dataclasses import dataclass

from ckptfs_accel import _native, zstd
from ckptfs_accel.types import MAX_CHUNK, AccelError, Buffer, Codec, DType, Encoded, Job

DELTA_THRESHOLD = 0.85
"""A delta keeps its keyframe alive, so it is used only under this share of the standalone size."""

PAIR_THRESHOLD = 0.85
"""A true twin leaves about 0.6 of the standalone size, and a chance match more than all of it."""

SPARSE_SHARE = 0.05
"""A delta of 16-bit floats is grouped if no more than this share changed. With more, that is far slower."""

GRID_THRESHOLD = 0.99
GROUPED = _native.GRID + 1
INCOMPRESSIBLE = 0.99
ZSTD_THRESHOLD = 0.9  # of the planes' size; zstd is several times slower


@dataclass(frozen=True, slots=True)
class Plan:
    codec: Codec
    standalone: int  # estimated
    lead: int = 0  # bytes before the first whole element
    base: Buffer | None = None  # the keyframe's chunk for DELTA, the twin for PAIR, perhaps a grid for PLANES
    grouped: bool = False  # a DELTA that lists its changes, and so has no planes

    @property
    def method(self) -> int:
        """The codec as native code knows it, where a grid and a grouped delta have their own numbers."""
        if self.grouped:
            return GROUPED
        return _native.GRID if self.codec == Codec.PLANES and self.base is not None else self.codec

    @property
    def has_planes(self) -> bool:
        return self.codec >= Codec.PLANES and not self.grouped


def plan_encoding(job: Job) -> Plan:
    data, dtype = job.data, job.dtype
    if len(data) > MAX_CHUNK:
        raise AccelError(f"a chunk of {len(data)} bytes is over the limit of {MAX_CHUNK >> 20} MiB")
    alone = _plan_standalone(data, dtype)
    if _can_pair(job) and (
        _native.estimate(data, dtype, Codec.PAIR, 0, job.twin) < PAIR_THRESHOLD * alone.standalone
    ):
        return Plan(Codec.PAIR, alone.standalone, 0, job.twin)
    if job.base is not None and len(job.base) == len(data):
        size, delta = _plan_delta(data, dtype, job.base, alone)
        if size < DELTA_THRESHOLD * alone.standalone:
            return delta
    return alone


def settle(job: Job, plan: Plan, payload: Buffer, nans: int) -> Encoded:
    """Return the result of a plan that was carried out, or the raw bytes if it saved nothing after all."""
    if len(payload) >= len(job.data):
        return Encoded(Codec.RAW, job.data, nans, len(job.data))
    standalone = len(payload) if plan.codec < Codec.DELTA else max(plan.standalone, len(payload))
    return Encoded(plan.codec, payload, nans, standalone)


def delta_ratio(data: Buffer, base: Buffer, dtype: DType) -> float:
    """Estimate a delta's size over the standalone size from a sample.

    It is infinite if the lengths differ.
    """
    if len(base) != len(data):
        return float("inf")
    alone = _plan_standalone(data, dtype)
    return _plan_delta(data, dtype, base, alone)[0] / max(alone.standalone, 1)


def _plan_delta(data: Buffer, dtype: DType, base: Buffer, alone: Plan) -> tuple[int, Plan]:
    """Return a delta's estimated size, and its plan."""
    size, lead = 0, alone.lead
    if dtype.is_guessed:  # Planes are much the same from any byte, but differences are not.
        size, lead = min(
            (_native.estimate(data, dtype, Codec.DELTA, at, base), at) for at in _leads(data, dtype)
        )
    if dtype.width == 2 and not lead:
        grouped, changed = _native.estimate_grouped(data, dtype, base)
        if changed <= SPARSE_SHARE:
            return grouped, Plan(Codec.DELTA, alone.standalone, 0, base, grouped=True)
    size = size or _native.estimate(data, dtype, Codec.DELTA, lead, base)
    return size, Plan(Codec.DELTA, alone.standalone, lead, base)


def _leads(data: Buffer, dtype: DType) -> range:
    """A cut in a file with no known tensors can fall inside an element."""
    return range(min(dtype.width, len(data) + 1) if dtype.is_guessed else 1)


def _can_pair(job: Job) -> bool:
    size = len(job.data)
    return job.dtype == DType.F32 and job.twin is not None and size % 4 == 0 and 2 * len(job.twin) == size


def _plan_standalone(data: Buffer, dtype: DType) -> Plan:
    size = len(data)
    leads = _leads(data, dtype)
    planes, lead = min((_native.estimate(data, dtype, Codec.PLANES, lead, None), lead) for lead in leads)
    if not dtype.is_float and not _native.is_zero(data):
        packed = zstd.estimate(data)
        # On opaque bytes that compress at all, zstd finds more in the whole than in a sample.
        if packed < (INCOMPRESSIBLE * size if dtype == DType.BYTES else ZSTD_THRESHOLD * planes):
            return Plan(Codec.ZSTD, packed, lead)
    if (grid := _native.fit_grid(data, dtype)) is not None:
        predicted = _native.estimate(data, dtype, _native.GRID, 0, grid)
        if predicted < GRID_THRESHOLD * planes:
            return Plan(Codec.PLANES, predicted, base=grid)
    if planes < INCOMPRESSIBLE * size:
        return Plan(Codec.PLANES, planes, lead)
    return Plan(Codec.RAW, size, lead)
