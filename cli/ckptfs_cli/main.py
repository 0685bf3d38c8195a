"""The entry point, and the one place where an error becomes a message and an exit code."""

import itertools
import logging
import os
import sys

import click

from ckptfs.catalog.address import AUTO
from ckptfs.errors import CkptfsError
from ckptfs.text.escaping import escaped
from ckptfs_cli import (
    checkpoints,
    config,
    doctor,
    drill,
    fstab,
    hot_tier,
    key,
    mount,
    plan,
    report,
    retention,
    rollback,
    shell,
    status,
    transfer,
    verify,
    volumes,
    wait,
)
from ckptfs_cli.interrupts import handle_ctrl_c
from ckptfs_cli.output import tell
from ckptfs_lifecycle.service.logs import TextFormatter

_TASKS: dict[str, list[click.Command]] = {
    "Save": [mount.run, mount.mount, mount.umount, mount.sync, transfer.import_],
    "Find and use checkpoints": [
        checkpoints.ls,
        checkpoints.show,
        checkpoints.latest,
        wait.wait,
        transfer.restore,
        volumes.volumes,
    ],
    "Go back": [rollback.rollback, checkpoints.undelete, checkpoints.heal],
    "Manage space": [
        retention.prune,
        retention.pin,
        retention.unpin,
        retention.gc,
        hot_tier.evict,
        hot_tier.prefetch,
    ],
    "Check": [status.status, verify.verify, drill.drill, report.report],
    "Set up": [doctor.doctor, config.group, key.key, plan.plan, shell.completion],
}
"""Every command, under its heading in `--help`."""


class _Group(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for task, commands in _TASKS.items():
            with formatter.section(task):
                formatter.write_dl([(f"{c.name:{width}}", c.get_short_help_str(200)) for c in commands])

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:  # It may quote a file name that the shell put in for a `*`.
            raise click.UsageError(escaped(error.format_message()), error.ctx) from None


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="ckptfs")
def cli() -> None:
    """A directory for training checkpoints: saves cost what the local disk costs, and survive the node.

    Every setting is also a flag, a CKPTFS_* variable and a key in the store's config.toml. `config` keeps
    those that say what happens to the data in the volume.

    \b
    Example: ckptfs run /mnt/ckpt --remote s3://team/run7 -- python train.py --out /mnt/ckpt
    """


for command in itertools.chain(*_TASKS.values()):
    for each in (command, *getattr(command, "commands", {}).values()):
        shell.fit_for_shell(each)
    cli.add_command(command)


def _hide_catalog() -> None:
    """Start again with the catalog's URL in the environment, since `ps` shows arguments to every user."""
    arguments = sys.argv[1:]
    for index, word in enumerate(itertools.takewhile(lambda word: word != "--", arguments)):
        option, equals, url = word.partition("=")
        url = url if equals else "".join(arguments[index + 1 : index + 2])
        if option == "--catalog" and url not in ("", AUTO):
            del arguments[index : index + 2 - len(equals)]
            interpreter = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
            os.execve(sys.executable, [*interpreter, *arguments], os.environ | {"CKPTFS_CATALOG": url})


def main() -> None:
    _hide_catalog()
    handle_ctrl_c()
    (handler := logging.StreamHandler()).setFormatter(TextFormatter("ckptfs: %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    try:
        name = os.path.basename(sys.argv[0])
        fstab.HELPERS.get(name, cli)(prog_name=name if name in fstab.HELPERS else "ckptfs")
    except CkptfsError as error:
        tell(str(error))
        sys.exit(error.exit_code)
    except OSError as error:
        where = (
            f"{os.fsdecode(error.filename)}: "
            if isinstance(error.filename, str | bytes | os.PathLike)
            else ""
        )
        tell(f"{where}{error.strerror or error}.")
        sys.exit(2 if isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError) else 1)
    except Exception as error:
        if os.environ.get("CKPTFS_TRACEBACK"):
            raise
        tell(f"Internal error: {error!r}. Please report it; CKPTFS_TRACEBACK=1 shows where it arose.")
        sys.exit(1)
