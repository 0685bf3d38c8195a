"""A job overwrites one directory, while surveys, seals and gc come at awkward moments."""

import os
import subprocess
import sys
import time

import pytest
from support.judging.stand_ins import contents
from support.live import live
from support.mounts import eventually

from ckptfs.catalog.locks import Lock
from ckptfs.repository.generation import State
from ckptfs_lifecycle.checkpoints import ledger
from ckptfs_lifecycle.checkpoints.survey import survey
from ckptfs_lifecycle.hot_tier.deleted import classified
from ckptfs_lifecycle.retention.gc.expiry import expired

NAMES = ("model.pt", "optimizer.pt")


def test_healing_brings_back_the_last_save_and_not_the_last_that_was_recorded(tmp_path, monkeypatch):
    def save(step, names=NAMES):
        for name in names:
            (last / name).write_bytes(contents(name, f"t:{step}"))

    def overtaken(self):
        save(2)
        save(3, NAMES[:1])
        (last / NAMES[1]).write_bytes(contents(NAMES[1], "t:3")[:500])
        return update(self)

    update = ledger.Ledger.update
    with live(tmp_path, env={"CKPTFS_SETTLE_TIME": "0.1s"}) as mount:
        (last := mount.dir / "run/last").mkdir(parents=True)
        save(1)
        eventually(lambda: not mount.catalog.tree.at_work())
        with monkeypatch.context() as patch:
            patch.setattr(ledger.Ledger, "update", overtaken)
            survey(mount.store)
        mount.node("heal")
        mount.node("restore", "run/last", tmp_path / "healed")
    assert [(tmp_path / "healed" / name).read_bytes() for name in NAMES] == [
        contents(n, "t:2") for n in NAMES
    ]


@pytest.mark.parametrize("event", ["gc", "a late seal"])
def test_half_an_overwrite_never_comes_to_pass_for_whole(tmp_path, event):
    def write(name, step):
        (last / name).write_bytes(contents(name, "t:any", 10_000 + step))

    def settle():
        eventually(lambda: not catalog.tree.at_work())
        with classified(mount.store):
            for g in catalog.generations.under():
                sizes = {catalog.versions[version].size for version in g.versions().values()}
                assert len(sizes) == 1 or not g.whole, g.evidence.reason
            for g in expired(catalog, time.time(), 0) if event == "gc" else ():
                catalog.generations.remove(g.id)

    model, optimizer = "model.safetensors", "optimizer.safetensors"
    with live(tmp_path) as mount:
        catalog = mount.catalog
        (last := mount.dir / "run/last").mkdir(parents=True)
        for step in range(0, 8, 2):
            write(model, step)
            with (last / optimizer).open("wb") as file:
                file.write(contents(optimizer, "t:any", 10_000 + step))
                in_a_child = os.dup(file.fileno())
            if event == "gc":
                os.close(in_a_child)
            write(model, step + 1)
            if event != "gc":
                os.close(in_a_child)
            settle()
            write(optimizer, step + 1)
            settle()


def test_saves_are_kept_at_their_ends_after_healing_and_after_an_edit(tmp_path):
    """Each of those leaves the save's last file newer than its first."""

    def save(step, names=NAMES):
        for name in names:
            (last / name).write_bytes(contents(name, "t:any", 10_000 + step))
            eventually(lambda: not catalog.tree.at_work())

    def saved_unseen(*steps):
        survey(mount.store)
        with catalog.lock(Lock.SURVEY):  # As behind a long upload.
            since = catalog.last_id()
            for step in steps:
                save(step)
        survey(mount.store)
        whole = (g for g in catalog.generations.under() if g.whole and g.order[0] > since)
        return [len({catalog.versions[version].size for version in g.versions().values()}) for g in whole]

    with live(tmp_path, env={"CKPTFS_SETTLE_TIME": "0s"}) as mount:
        catalog = mount.catalog
        (last := mount.dir / "run/last").mkdir(parents=True)
        saved_unseen(1, 2, 3)
        save(4, NAMES[:1])
        assert "Brought back" in mount.node("heal").stdout
        assert saved_unseen(5, 6, 7) == [1, 1, 1]
        edit = "import sys; open(sys.argv[1], 'wb').write(sys.stdin.buffer.read())"
        command = [sys.executable, "-c", edit, last / NAMES[1]]
        data = contents(NAMES[1], "t:any", 9_000)
        subprocess.run(command, input=data, start_new_session=True, check=True, timeout=60)
        eventually(
            lambda: survey(mount.store) or any(g.state is State.CURRENT for g in catalog.generations.under())
        )
        assert saved_unseen(8, 9, 10) == [1, 1, 1]
