"""A survey records what it saw some time later, and a job does not wait for it."""

from support.judging.stand_ins import contents
from support.live import live
from support.mounts import eventually

from ckptfs_lifecycle.checkpoints import ledger
from ckptfs_lifecycle.checkpoints.survey import survey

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
