"""`verify` from end to end, and its JSON."""

import os
from typing import Any, NamedTuple

from ckptfs.progress import Notify, Progress
from ckptfs.store.deadlines import for_drain
from ckptfs.store.store import Store
from ckptfs_lifecycle.heal.reinstate import reinstate
from ckptfs_lifecycle.replication import replicator
from ckptfs_lifecycle.session.writer import writer
from ckptfs_lifecycle.tools.verify.checker import check
from ckptfs_lifecycle.tools.verify.findings import Findings


class Report(NamedTuple):
    found: Findings
    left: Findings
    """What is still wrong: all of `found`, unless it was repaired."""

    @property
    def exit_code(self) -> int:
        return 1 if self.left.problems else 3 if self.left.unreachable else 0

    def as_json(self) -> dict[str, Any]:
        found, left = self

        def states(before: dict[bytes, bool], after: dict[bytes, bool]) -> list[dict[str, str]]:
            words = {None: "repaired", False: "repairable", True: "lost"}
            return [
                {"path": os.fsdecode(path), "state": words[after.get(path)]}
                for path in sorted(before | after)
            ]

        remaining = {problem[:3] for problem in left.problems}
        problems = {problem[:3]: problem for problem in (*found.problems, *left.problems)}
        return {
            "ok": not self.exit_code,
            "checked": {
                name: found.counts[name] for name in ("files", "objects", "read", "sha256", "unhashed")
            },
            "remotes": found.remotes,
            "unreachable": [{"url": url, "error": error} for url, error in left.unreachable.items()],
            "problems": [
                p._asdict() | {"message": str(p), "repaired": key not in remaining}
                for key, p in problems.items()
            ],
            "checkpoints": states(found.checkpoints, left.checkpoints),
            "files": states(found.files, left.files),
            "rounded": [
                {"path": os.fsdecode(path), "bits": each.bits or None, "masters": each.masters}
                for path, each in sorted(found.rounded.items())
            ],
        }


def verify(store: Store, path: bytes, share: float, tell: Notify, progress: Progress | None = None) -> Report:
    found = check(store, path, share, tell, progress)
    if found.is_writer:
        reinstate(store, tell)
    return Report(found, found)


def verify_and_repair(
    store: Store, path: bytes, share: float, tell: Notify, progress: Progress | None = None
) -> Report:
    """Check, repair, and check again. What the second check no longer finds counts as repaired."""
    from ckptfs_lifecycle.tools.verify.repair import repair

    with writer(store, tell, repairing=True) as writing:
        publisher = writing.publisher()
        found = check(store, path, share, tell, progress)
        left = found
        if found.problems and publisher.lease.repository.url not in found.unreachable:
            repair(store, publisher, found)
            replicator.drain(store, for_drain(store), lambda _: None)
            left = check(store, path, 0, lambda _: None, again=found)
        if reinstate(store, tell):
            writing.publish_soon()
        return Report(found, left)
