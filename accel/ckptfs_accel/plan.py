"""Chooses a chunk's codec from samples. All back ends follow this plan, so all write the same bytes."""

from dataclasses import dataclass

from ckptfs_accel import _native, zstd
from ckptfs_accel.types import MAX_CHUNK, AccelError, Buffer, Codec, DType, Encoded, Job

DELTA_THRESHOLD = 0.85
"""A delta keeps its keyframe alive, so it is used only under this share of the standalone size."""

PAIR_THRESHOLD = 0.85
"""A true twin leaves about 0.6 of the standalone size, and a chance match more than all of it."""

GRID_THRESHOLD = 0.99
INCOMPRESSIBLE = 0.99
ZSTD_THRESHOLD = 0.9  # of the planes' size; zstd is several times slower


@dataclass(frozen=True, slots=True)
class Plan:
    codec: Codec
    standalone: int  # estimated
    lead: int = 0  # bytes before the first whole element
    base: Buffer | None = None  # the keyframe's chunk for DELTA, the twin for PAIR, perhaps a grid for PLANES

    @property
    def method(self) -> int:
        """The codec as native code knows it, where planes with a grid have their own number."""
        return _native.GRID if self.codec == Codec.PLANES and self.base is not None else self.codec

    @property
    def has_planes(self) -> bool:
        return self.codec >= Codec.PLANES


def plan_encoding(job: Job) -> Plan:
    data, dtype = job.data, job.dtype
    if len(data) > MAX_CHUNK:
        raise AccelError(f"a chunk of {len(data)} bytes is over the limit of {MAX_CHUNK >> 20} MiB")
    alone = _plan_standalone(data, dtype)
    references = (
        (Codec.PAIR, job.twin if _can_pair(job) else None, PAIR_THRESHOLD),
        (
            Codec.DELTA,
            job.base if job.base is not None and len(job.base) == len(data) else None,
            DELTA_THRESHOLD,
        ),
    )
    for codec, base, threshold in references:
        if (
            base is not None
            and _native.estimate(data, dtype, codec, alone.lead, base) < threshold * alone.standalone
        ):
            return Plan(codec, alone.standalone, alone.lead, base)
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
    return _native.estimate(data, dtype, Codec.DELTA, alone.lead, base) / max(alone.standalone, 1)


def _can_pair(job: Job) -> bool:
    size = len(job.data)
    return job.dtype == DType.F32 and job.twin is not None and size % 4 == 0 and 2 * len(job.twin) == size


def _plan_standalone(data: Buffer, dtype: DType) -> Plan:
    size = len(data)
    # A content-defined cut can fall inside an element.
    leads = range(min(dtype.width, size + 1) if dtype.is_guessed else 1)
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
