"""What a mount says about its settings as it starts."""

import shlex
from collections.abc import Iterator

from ckptfs.config import sources
from ckptfs.config.volume import STORAGE
from ckptfs.store.store import Store


def about_settings(store: Store) -> Iterator[str]:
    settings, own, file = store.settings, store.path / "config.toml", store.config_path
    if problem := store.volume_settings.problem:
        yield problem
    if file != own and own.exists():
        yield f"{own} is not read, since {file} takes its place."
    if settings.read_only or problem:
        return
    names = sources.only_in_file(settings, store.remote_specs()[0])
    if file != own:  # It travels with the job, but a gc elsewhere also writes packs.
        names = [name for name in names if name in STORAGE]
    if names:
        command = shlex.join(["ckptfs", "config", "set", "--store", str(store.path), "--from", str(file)])
        them = "them" if names[1:] else "it"
        yield (
            f"Only {file} sets {', '.join(names)}, so a node without that file would go on without {them}. "
            f"To keep {them} in the volume, run: {command}"
        )
    if "retention" in store.flags and len(settings.retention) > 1:
        yield "The retention flags apply to every run, in place of the policies in the file and the volume."
