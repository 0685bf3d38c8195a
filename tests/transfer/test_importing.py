"""`import` puts its files in place in one transaction, for which every save waits."""

import os
from collections import Counter

import pytest
from support.volumes import Volume, restored

from ckptfs.catalog.transaction import Transaction
from ckptfs_lifecycle.transfer.importer import import_tree


@pytest.fixture
def volume(tmp_path, new_catalog):
    return Volume(
        tmp_path / "store", tmp_path / "remote", **({"catalog": url} if (url := new_catalog()) else {})
    )


def test_new_files_take_no_statements_of_their_own(volume, tmp_path, monkeypatch):
    for number in range(300):
        (directory := tmp_path / "source" / str(number % 3)).mkdir(parents=True, exist_ok=True)
        (directory / f"{number}.txt").touch()
    statements, placing, run = Counter(), set(), Transaction.run

    def counted(tx, sql, *arguments):
        statements[tx] += 1
        if sql.startswith("INSERT INTO entries"):
            placing.add(tx)
        return run(tx, sql, *arguments)

    with volume.writing() as writing:
        monkeypatch.setattr(Transaction, "run", counted)
        import_tree(writing, tmp_path / "source", b"deep/er")
    assert len(placing) == 1
    assert statements[placing.pop()] < 50
    assert len(restored(tmp_path / "remote")) == 300


def test_a_second_import_merges_and_counts_links(volume, tmp_path):
    source = tmp_path / "source"
    (source / "old").mkdir(parents=True)
    (source / "old" / "file").write_bytes(b"first")
    (source / "kept").write_bytes(b"kept")
    with volume.writing() as writing:
        import_tree(writing, source, b"")
        (source / "kept").unlink()
        (source / "old" / "file").write_bytes(b"second")
        (source / "old" / "new" / "inner").mkdir(parents=True)
        os.link(source / "old" / "file", source / "old" / "new" / "twin")
        import_tree(writing, source, b"")
        tree = writing.store.catalog.tree
        links = {path.decode(): inode.nlink for path, inode in tree.walk(tree.resolve(b""))}
    files = {"kept": b"kept", "old/file": b"second", "old/new/twin": b"second"}
    assert restored(tmp_path / "remote") == files
    directories = {"": 3, "old": 3, "old/new": 3, "old/new/inner": 2}
    assert links == directories | {"kept": 1, "old/file": 2, "old/new/twin": 2}
