"""Megatron-Bridge: Megatron's iter_N, to which it adds `train_state.pt` and then `run_config.yaml`."""

from collections.abc import Iterator

from ckptfs_lifecycle.layouts.frameworks import megatron
from ckptfs_lifecycle.layouts.model import Case, Lack, Layout, PointerFile

_STATE = "train_state.pt"
_OWN = (_STATE, "run_config.yaml")


def matches(case: Case) -> bool:
    return megatron.matches(case) and any(name in case.files for name in _OWN)


def expect(case: Case) -> Iterator[Lack]:
    yield from megatron.expect(case)
    yield from (Lack(f"{name} is missing") for name in _OWN if name not in case.files)


LAYOUT = Layout(
    "megatron-bridge",
    matches=matches,
    check=megatron.check,
    expect=expect,
    pointers=(
        megatron.LAYOUT.pointers[0]._replace(required_by="megatron-bridge"),
        PointerFile(f"latest_{_STATE}", copy_of=_STATE),  # A resume reads this before the tracker.
    ),
)
