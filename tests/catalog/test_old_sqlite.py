"""The SQLite of an older distribution."""

import json
import os
import shutil

import pytest
from support.live import noise
from support.mounts import ckptfs, tree_of
from support.old_sqlite import LIBRARY, libraries_of

from ckptfs.store.store import Store


def test_a_round_trip_on_sqlite_3_34(new_node, old_sqlite, tmp_path):
    node = new_node(env=old_sqlite | {"CKPTFS_GRACE": "0s"})
    node.mount()
    assert [LIBRARY.resolve() in libraries_of(pid) for pid in node.pids().values()] == [True] * 3
    for step in (1, 2, 3):
        (draft := node / "run/draft").mkdir(parents=True)
        (draft / "model.bin").write_bytes(noise(300_000, step))
        (draft / "DONE").touch()
        draft.rename(node / f"run/step-{step}")
        node.sync()
    (node / "notes").write_text("first")
    (node / "link").hardlink_to(node / "notes")
    (node / "notes").write_text("second")
    shutil.rmtree(node / "run/step-1")
    node.sync()
    before = set(os.listdir(node.remote / "packs"))
    node("gc")
    assert before - set(os.listdir(node.remote / "packs"))
    node("evict")
    expected = tree_of(node.dir)
    assert (node / "run/step-2/model.bin").read_bytes() == noise(300_000, 2)
    node.umount()
    ckptfs("restore", "--remote", node.remote, ".", tmp_path / "out", env=old_sqlite)
    assert tree_of(tmp_path / "out") == expected


def test_a_sqlite_that_is_too_old_is_named_by_doctor_and_by_a_mount(new_node, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sqlite3; sqlite3.sqlite_version, sqlite3.sqlite_version_info = '3.22.0', (3, 22, 0)"
    )
    node = new_node(env={"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', tmp_path)}"})
    checks = json.loads(node("doctor", "--json", code=1).stdout)["checks"]
    (failed,) = (check for check in checks if check["state"] == "fail")
    assert "SQLite 3.22.0" in failed["found"] and "3.24" in failed["found"] and "Upgrade" in failed["remedy"]
    assert "SQLite 3.22.0" in node.mount(code=2).stderr


@pytest.mark.parametrize(
    ("statement", "args", "returned", "left"),
    [
        ("DELETE FROM t WHERE n > ? RETURNING id, n", [10], [(2, 20), (3, 30)], [10]),
        ("DELETE FROM t WHERE n > ? RETURNING id", [30], [], [10, 20, 30]),
        ("DELETE FROM t WHERE n = (SELECT MAX(n) FROM t WHERE n < ?) RETURNING n", [30], [(20,)], [10, 30]),
        ("UPDATE t SET n = n + ? WHERE n < ? RETURNING id, n", [50, 30], [(1, 60), (2, 70)], [60, 70, 30]),
        ("UPDATE t SET n = ? WHERE id = @node - 9 RETURNING n", [0], [], [10, 20, 30]),
        (
            "UPDATE t SET n = 0 WHERE n IN (SELECT MAX(n) FROM t WHERE id < ?) RETURNING id",
            [3],
            [(2,)],
            [10, 0, 30],
        ),
    ],
)
def test_returning_means_the_same_on_both_databases(tmp_path, new_catalog, statement, args, returned, left):
    with Store(tmp_path, {"catalog": new_catalog()}, create=True) as store, store.catalog.write() as tx:
        tx.run("CREATE TABLE t (id BIGINT PRIMARY KEY, n BIGINT)")
        tx.run("INSERT INTO t VALUES (1, 10), (2, 20), (3, 30)")
        assert sorted(tx.rows(statement, *args)) == returned
        assert tx.column("SELECT n FROM t ORDER BY id") == left


def test_a_returning_that_only_a_new_sqlite_could_run_is_refused_by_any(tmp_path):
    refused = pytest.raises(AssertionError, match="RETURNING takes")
    with Store(tmp_path, create=True) as store, store.catalog.write() as tx, refused:
        tx.rows("INSERT INTO loose VALUES (1) RETURNING version")
