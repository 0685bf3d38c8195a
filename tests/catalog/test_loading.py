"""Following snapshot by snapshot ends where loading afresh does, whatever the follower did in between."""

import os
import random
import shutil
from contextlib import suppress

import pytest
from support.indexes import small_index_env
from support.live import live, noise
from support.mounts import tree_of
from support.saving import save

from ckptfs.catalog.load import loader
from ckptfs.store.remotes import primary
from ckptfs.store.store import Store
from ckptfs_lifecycle.checkpoints import moving
from ckptfs_lifecycle.heal.healer import heal
from ckptfs_lifecycle.hot_tier import prefetcher
from ckptfs_lifecycle.retention.gc.collector import collect
from ckptfs_lifecycle.session import attach
from ckptfs_lifecycle.session.follower import Follower
from ckptfs_lifecycle.session.writer import Writer
from ckptfs_lifecycle.transfer.restorer import restore


def quiet(_):
    pass


def attached(path, remote):
    store = Store(path, {"remote": [str(remote)], "read_only": True}, create=True)
    attach.catch_up(store, attach.open_volume(store, quiet), quiet)
    return store


def dump(store):
    """All that a catalog knows, apart from the numbers that it gives to inodes and packs."""
    store.collect_garbage()
    catalog, first_names = store.catalog, {}
    savings = catalog.chunks.savings()
    catalog.chunks.load_all()
    assert catalog.chunks.savings() == savings
    return {
        "tree": {
            path: (inode.entry()._replace(link=0), inode.nlink, first_names.setdefault(inode.id, path))
            for path, inode in sorted(catalog.tree.walk(catalog.tree.resolve(b"")))
        },
        "versions": {v.id: (v.size, v.durable, catalog.chunks.extents(v.id)) for v in catalog.versions.all()},
        "generations": catalog.generations.under(),
        "packs": catalog.chunks.pack_records(list(catalog.published.pack_names())),
        "savings": catalog.chunks.savings(),
        "records": [
            {key: value for key, value in catalog.published.from_segment(first) if value}
            for first in range(4)
        ],
    }


def change_something(top, chance):
    def somewhere():
        return top.joinpath(*chance.choices(["a", "b", "a.b"], k=chance.choice([1, 1, 2, 2, 3])))

    def remove(path):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)

    def write(mode):
        if not path.is_fifo():
            with open(path, mode) as file:
                file.write(noise(chance.choice([0, 10, 5000]), chance.randrange(6)))

    path, other, step = somewhere(), somewhere(), chance.randrange(4)
    with suppress(OSError):
        if chance.random() < 0.3:
            remove(path)
        chance.choice(
            [
                lambda: write("wb"),
                lambda: write("ab"),
                lambda: path.mkdir(parents=True),
                lambda: path.symlink_to("nowhere/at/all"),
                lambda: os.mkfifo(path),
                lambda: other.rename(path),
                lambda: os.link(other, path, follow_symlinks=False),
                lambda: os.link(other, path, follow_symlinks=False),
                lambda: os.utime(path, (1, chance.randrange(10**9)), follow_symlinks=False),
                lambda: save(top / "run", step, 2 * chance.randrange(1, 3000), chance.choice([1, 2, 2])),
                lambda: remove(top / f"run/step-{step}"),
            ]
        )()


def change_the_follower(store, chance):
    """Healing makes files of its own, under numbers that the writer will soon give to others."""
    heal(store, quiet)
    for number in range(chance.randrange(20)):
        moving.write_pointer(store, b"own/%d" % number, "text", b"x" * 10)
    prefetcher.prefetch(store, b"")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow(on="[1]")
@pytest.mark.slow(on="[2]")
@pytest.mark.slow(on="[3]")
def test_following_equals_loading_afresh(tmp_path, seed):
    chance, env = random.Random(seed), {} if seed % 2 else small_index_env()
    with (
        live(tmp_path, env={"CKPTFS_GRACE": "0", **env}) as mount,
        attached(tmp_path / "f", mount.node.remote) as store,
    ):
        follower, loaded = Follower(store), set()
        for turn in range(24):
            for _ in range(chance.randrange(1, 25)):
                change_something(mount.dir, chance)
            mount.sync()
            if chance.random() < 0.15:
                settings = {"grace": "0", "max_unused": "0"}
                with Store(mount.node.store, settings) as beside:
                    collect(beside, Writer(beside, None).publisher())
                mount.sync()
            before = loader.last_snapshot(store.catalog)
            follower.follow()
            snapshot = loader.last_snapshot(store.catalog)
            if snapshot == before or chance.random() < 0.1:
                continue
            loaded.add(snapshot.key)
            with Store(tmp_path / f"fresh{turn}", store.flags, create=True) as fresh:
                loader.load(fresh.catalog, *loader.fetch(primary(store), snapshot.key))
                assert dump(store) == dump(fresh)
            if chance.random() < 0.4:
                change_the_follower(store, chance)
        assert len(loaded) > 12
        assert bool(snapshot.parts) == bool(env)

        shutil.rmtree(mount.dir / "run", ignore_errors=True)
        (mount.dir / "last").write_text("word")
        mount.sync()
        follower.follow()
        restore(store, b"", tmp_path / "copy", quiet)
        assert tree_of(tmp_path / "copy") == tree_of(mount.dir)


def test_following_costs_what_changed(tmp_path, proxy):
    with live(tmp_path, remote=proxy.url, env=proxy.bucket.env) as mount:
        for number in range(300):
            (mount.dir / f"{number}").write_bytes(noise(20, number))
        mount.sync()
        with attached(tmp_path / "f", proxy.url) as store:
            whole, follower = sum(r.downloaded for r in proxy.seen("GET", "meta/")), Follower(store)
            proxy.requests.clear()
            follower.follow()
            assert len(proxy.requests) == 1

            (mount.dir / "7").rename(mount.dir / "seven")
            mount.sync()
            follower.follow()
            assert store.catalog.tree.resolve(b"seven") and not store.catalog.tree.resolve(b"7")
            assert 0 < sum(r.downloaded for r in proxy.seen("GET", "meta/")) < whole / 10


def test_a_fenced_writers_last_snapshot_is_undone(tmp_path):
    """A follower can load a snapshot that the next writer never saw, and whose numbers it uses again."""
    with live(tmp_path / "old") as old:
        for number in range(50):
            (old.dir / f"{number}").write_text(f"{number}")
        old.sync()
        shutil.copytree(old.node.remote, tmp_path / "remote")
        for number in range(10):
            (old.dir / f"late{number}").write_text("old")
        (old.dir / "0").unlink()
        old.sync()
    with attached(tmp_path / "f", old.node.remote) as store:
        prefetcher.prefetch(store, b"")
        with live(tmp_path / "new", "--takeover", remote=tmp_path / "remote") as new:
            for number in range(10):
                (new.dir / f"new{number}").write_text("new")
            new.sync()
            shutil.copytree(new.node.remote, old.node.remote, dirs_exist_ok=True)
            Follower(store).follow()
            assert loader.last_snapshot(store.catalog).key == primary(store).newest_snapshot()
            restore(store, b"", tmp_path / "copy", quiet)
            assert tree_of(tmp_path / "copy") == tree_of(new.dir)
