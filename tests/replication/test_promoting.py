import shutil

import pytest
from support.dataplane import MIB, noise
from support.volumes import Volume, flip, objects, restored

from ckptfs.errors import Held, Unreachable, UsageError
from ckptfs.remote.directory import DirectoryRemote
from ckptfs_lifecycle.replication.replicator import lags
from ckptfs_lifecycle.session import stores

EVERYTHING = ("packs", "meta", "snapshots", "epochs")


@pytest.fixture
def old(tmp_path, primary, replica):
    volume = Volume(tmp_path / "old", primary, replica, grace=0, max_unused=0)
    volume.save("a", noise(MIB))
    return volume


@pytest.fixture
def new(tmp_path, replica):
    return Volume(tmp_path / "new", replica)


@pytest.mark.parametrize("fate", ["gone", "emptied", "no packs", "bad pack", "bad metadata"])
def test_a_new_node_reads_from_the_replica_what_the_primary_lacks(old, primary, replica, fate):
    if fate == "bad pack":
        old.damage(primary, "a")
    elif fate == "bad metadata":
        for key in objects(primary, "meta"):
            flip(primary / key)
    else:
        shutil.rmtree(primary / "packs" if fate == "no packs" else primary)
    if fate == "emptied":
        primary.mkdir()
    assert restored(primary, replica) == old.files


def test_no_new_volume_takes_the_place_of_a_lost_primary(old, new, primary, replica):
    shutil.rmtree(primary)
    with pytest.raises(UsageError, match="--takeover"):
        new.sync(primary, replica)
    assert not primary.exists()


def test_a_replica_without_a_snapshot_is_not_an_empty_volume(old, new, replica):
    for folder in ("snapshots", "packs"):
        shutil.rmtree(replica / folder)
    with pytest.raises(UsageError, match="not caught up"):
        restored(replica)
    with pytest.raises(UsageError, match="not caught up"):
        new.sync(takeover=True)


def test_a_promoted_replica_is_never_touched_by_the_old_writer(old, new, replica):
    with pytest.raises(Held, match="--takeover"):
        new.sync()
    new.sync(takeover=True)
    before = objects(replica, *EVERYTHING)
    with old.writing() as writing:
        old.save("b", noise(1000, 1), writing)
        old.remove_and_collect("a", writing)
    assert objects(replica, *EVERYTHING) == before and "primary in its own right" in old.said[-1]
    new.save("c", b"new")
    assert restored(replica) == {"a": noise(MIB), "c": b"new"}


@pytest.mark.parametrize("moment", ["packs/", "snapshots/"])
def test_a_promotion_in_the_middle_of_a_copy_wins(old, new, replica, monkeypatch, moment):
    real, promoted = DirectoryRemote.put, []

    def put(self, key, data, **options):
        if self.url == str(replica) and key.startswith(moment) and not promoted:
            promoted.append(True)
            new.sync(takeover=True)
        real(self, key, data, **options)

    for _ in range(3):  # The old writer's epochs run on.
        old.sync()
    with old.writing() as writing:
        old.save("b", noise(1000, 1), writing)
        old.remove_and_collect("a", writing)
        monkeypatch.setattr(DirectoryRemote, "put", put)
    assert promoted and restored(replica) == {"a": noise(MIB)}


def test_a_move_is_refused_until_the_replica_has_caught_up(tmp_path, old, primary, replica):
    with old.writing(primary) as writing:
        old.save("b", b"only in the primary", writing)
    before = objects(primary, *EVERYTHING), objects(replica, *EVERYTHING)
    for order, takeover in [
        ((replica,), False),
        ((replica, primary), True),
        ((tmp_path / "unheard-of",), False),
    ]:
        with pytest.raises(UsageError, match="has not caught up"):
            old.sync(*order, takeover=takeover)
    assert (objects(primary, *EVERYTHING), objects(replica, *EVERYTHING)) == before
    old.sync()
    old.remotes = replica, primary
    old.save("c", b"after the move")
    assert restored(replica) == restored(primary) == old.files
    with pytest.raises(Held, match="is a replica"):
        Volume(tmp_path / "stray", primary).sync()
    with old.store() as store:
        assert lags(store) == [{"url": str(primary), "lag": 0, "error": None}]


def test_the_same_store_needs_takeover_to_leave_a_lost_primary(old, primary, replica):
    shutil.rmtree(primary)
    with pytest.raises(Unreachable, match="--takeover"):
        old.sync(replica)
    old.sync(replica, takeover=True)
    old.remotes = (replica,)
    old.save("b", b"goes on")
    assert restored(replica) == old.files


def test_a_writer_outranks_every_snapshot_even_with_the_epochs_lost(tmp_path, old, primary):
    old.save("b", b"1")
    shutil.rmtree(primary / "epochs")
    Volume(tmp_path / "next", primary).save("c", b"2")
    assert restored(primary).keys() == {"a", "b", "c"}


def test_a_store_does_not_read_from_a_lagging_replica_alone(old, primary, replica):
    with old.writing(primary) as writing:
        old.save("b", b"only in the primary", writing)
    with (
        pytest.raises(UsageError, match="not caught up"),
        stores.reading(old.path, {"remote": [str(replica)]}, print),
    ):
        pass
    with stores.reading(old.path, {}, print) as store:
        assert [spec.url for spec in store.remote_specs()] == [str(primary)]
