"""Upgrading a volume that an older ckptfs wrote. It takes one put, so a kill leaves it done or not begun."""

from ckptfs.progress import Notify
from ckptfs.repository.lease import Lease


def upgrade(lease: Lease, tell: Notify) -> None:
    """Raise the primary's marker to what this ckptfs writes, before anything of the kind is written.

    It takes the lease, because an older writer must be gone or fenced by then. Replicas follow as they are
    copied to.
    """
    repository = lease.repository
    if old := repository.outdated_marker():
        new = old.upgraded()
        what = f"from format {old.format} to {new.format}"
        if old.format == new.format:
            what = f"with the features {', '.join(sorted(new.features - old.features))}"
        tell(
            f"Upgrading the volume in {repository.url} {what}. No data is rewritten. "
            "Older versions of ckptfs will refuse it, so upgrade every node that uses it."
        )
        repository.replace_marker(new)
