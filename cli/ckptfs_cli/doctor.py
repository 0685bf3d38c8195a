"""The doctor command."""

import sys
from dataclasses import asdict

import click

from ckptfs_cli import options
from ckptfs_cli.help import Command
from ckptfs_cli.output import print_json, say
from ckptfs_cli.target import Target


@click.command(cls=Command)
@click.argument("path", required=False)
@options.as_json
@options.with_target(
    read_only="Write nothing to the remotes.",
    allow_other="Try a mount that lets other users in.",
    fuse="With --no-fuse, try no mount.",
    accel="cuda, to try the GPU.",
)
def doctor(target: Target, path: str | None, as_json: bool) -> None:
    """Check this machine and its remotes. Exit 1 if a check fails.

    It tries FUSE, the disk, the catalog, each remote and the GPU, and leaves nothing behind.
    PATH is a mount point, present or planned.
    Example: ckptfs doctor /mnt/ckpt --store /nvme/ckptfs --remote s3://team/run7
    """
    from ckptfs_lifecycle.tools.doctor.checks import choose_store, examine

    findings, subject = [], None
    for finding in examine(choose_store(path, target.store_for(path), target.flags), target.flags, path):
        findings.append(finding)
        if as_json:
            continue
        if finding.subject != subject:
            say()
            if subject := finding.subject:
                say(subject)
        say(f"{finding.state:<4}  {finding.check:<18}  {finding.found}")
        if finding.remedy:
            say(f"{'':<26}{finding.remedy}")
    ok = all(finding.state != "fail" for finding in findings)
    if as_json:
        print_json({"ok": ok, "checks": [asdict(finding) for finding in findings]})
    sys.exit(0 if ok else 1)
