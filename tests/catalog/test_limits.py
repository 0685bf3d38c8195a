"""What is refused beyond each limit of docs/reference/limits.md, and that work does not grow with size."""

import errno
import os
import random
import stat

import pytest
from support.mounts import ckptfs
from support.volumes import Volume, restored

from ckptfs.catalog import limits
from ckptfs.errors import CkptfsError, Damaged, UsageError
from ckptfs.model import ROOT
from ckptfs.mount.vfs.filesystem import FileSystem
from ckptfs.mount.vfs.rules import Caller, Refused
from ckptfs.repository.generation import Generation
from ckptfs_lifecycle.publish import commit
from ckptfs_lifecycle.service.hooks import MountHooks
from ckptfs_lifecycle.transfer.importer import import_tree

DIRECTORY, FILE = stat.S_IFDIR | 0o755, stat.S_IFREG | 0o644


def caller():
    return Caller(random.getrandbits(40), 0, 0)


def refusal(call, *arguments):
    with pytest.raises(Refused) as caught:
        call(caller(), *arguments)
    return caught.value.errno


@pytest.fixture
def volume(tmp_path):
    return Volume(tmp_path / "store", tmp_path / "remote")


def test_a_file_has_at_most_so_many_names(volume):
    with volume.writing() as writing:
        rules = FileSystem(writing.store, MountHooks(writing.store)).names
        file = rules.mknod(caller(), ROOT, b"first", FILE)
        with writing.store.catalog.write() as tx:
            tx.run("UPDATE inodes SET nlink = ? WHERE id = ?", limits.MAX_LINKS - 1, file.id)
        assert rules.link(caller(), file.id, ROOT, b"last").nlink == limits.MAX_LINKS
        assert refusal(rules.link, file.id, ROOT, b"one more") == errno.EMLINK


def test_a_cluster_publishes_its_longest_path_and_refuses_a_longer_one(tmp_path, catalog_url):
    volume = Volume(tmp_path / "store", tmp_path / "remote", catalog=catalog_url)
    noise = bytes(random.Random(0).choices(range(48, 256), k=4000))  # PostgreSQL cannot compress it.
    with volume.writing() as writing:
        rules = FileSystem(writing.store, MountHooks(writing.store)).names
        parts, parent = [b"top", *(noise[n : n + 250] for n in range(0, 2250, 250))], ROOT
        last = noise[3000:][: limits.MAX_SHARED_DIRECTORY_BYTES - len(b"/".join(parts)) - 1]
        for part in parts:
            parent = rules.mknod(caller(), parent, part, DIRECTORY).id
        deepest = rules.mknod(caller(), parent, last, DIRECTORY).id
        rules.mknod(caller(), deepest, noise[-255:], FILE)

        assert refusal(rules.mknod, parent, last + b"x", DIRECTORY) == errno.ENAMETOOLONG
        assert refusal(rules.rename, ROOT, b"top", ROOT, b"tops", 0) == errno.ENAMETOOLONG
        with pytest.raises(UsageError, match="too deep"):
            volume.save("d/" * 1200 + "file", b"data", writing)
        rules.rename(caller(), ROOT, b"top", ROOT, b"new", 0)
        writing.sync()
    assert restored(tmp_path / "remote", path=b"/".join([b"new", *parts[1:], last])) == {
        os.fsdecode(noise[-255:]): b""
    }


def test_a_record_that_no_node_could_load_is_not_published(volume, tmp_path, monkeypatch):
    volume.save("small", b"data")
    monkeypatch.setattr(commit, "MAX_RECORD_BYTES", 150)
    with pytest.raises(CkptfsError, match="large cannot be published: its list of chunks"):
        volume.save("large", b"x" * (24 << 20))
    assert restored(tmp_path / "remote") == {"small": b"data"}


def test_no_id_is_handed_out_that_a_new_node_would_refuse(volume):
    with volume.store() as store:
        store.catalog.skip_ids(limits.MAX_ID - 2)
        assert store.catalog.tick() == limits.MAX_ID - 1
        with pytest.raises(CkptfsError, match="used up its ids"):
            store.catalog.tick()


def test_a_broken_page_gets_a_sentence_and_is_not_held_against_a_checkpoint(volume):
    volume.sync()
    with volume.store() as store, store.catalog.read() as tx:
        page = tx.value("SELECT rootpage FROM sqlite_master WHERE name = 'generations'")
    with (volume.path / "catalog.db").open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)
    assert "mount the remote on a new store" in ckptfs("ls", "--store", volume.path, code=1).stderr
    with volume.store() as store, pytest.raises(CkptfsError) as caught:
        store.catalog.generations.under()
    assert not isinstance(caught.value, Damaged)


def test_a_new_save_is_judged_without_reading_all_of_a_long_run(volume, tmp_path, monkeypatch):
    def add(steps):
        for step in steps:
            (tmp_path / f"{steps[0]}/step_{step}").mkdir(parents=True)
            (tmp_path / f"{steps[0]}/step_{step}/model.dat").write_bytes(b"%d" % step)
        import_tree(writing, tmp_path / str(steps[0]), b"run")

    with volume.writing() as writing:
        add(range(1, 400))
        read, decode = set(), Generation.from_row
        monkeypatch.setattr(Generation, "from_row", lambda *row: read.add(row[0]) or decode(*row))
        add([400])
        assert 3 < len(read) < 50
        assert writing.store.catalog.generations.at(b"run/step_400")[0].evidence.verdict == "finished"
