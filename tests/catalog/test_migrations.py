"""Upgrading a catalog, with steps that these tests supply."""

import json
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from support.mounts import ckptfs, eventually
from support.postgres import postgres_server

from ckptfs.catalog import schema
from ckptfs.catalog.locks import Lock
from ckptfs.catalog.state import Key
from ckptfs.errors import CkptfsError, Held, UsageError
from ckptfs.store.store import Store

ADD = "CREATE TABLE notes (id INTEGER PRIMARY KEY, text TEXT); INSERT INTO notes VALUES (1, 'a;b') -- end"
GROW = "INSERT INTO notes SELECT MAX(id) + 5000000000, 'c' FROM notes"
NOTES = [(1, "a;b"), (5000000001, "c")]
NEWER = """
import json, sys
from ckptfs.catalog import schema
from ckptfs_cli.main import main
schema.STEPS += [schema.Step(*step) for step in json.loads(sys.argv.pop(1))]
main()
"""

KEPT, LATE = Key("kept", None), Key("late", None)


@contextmanager
def newer(*steps):
    """This process as a later version of ckptfs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schema, "STEPS", [*schema.STEPS, *(schema.Step(*step) for step in steps)])
        yield


def newer_command(steps, *arguments):
    return [sys.executable, "-P", "-c", NEWER, json.dumps(steps), *map(str, arguments)]


def notes(path):
    with Store(path) as store, store.catalog.read() as tx:
        assert tx.get(KEPT) == "all along"
        return tx.rows("SELECT id, text FROM notes ORDER BY id")


def when_free(action):
    """PostgreSQL takes a moment to notice that a session has ended."""

    def attempt():
        try:
            return [action()]
        except Held:
            return None

    return eventually(attempt)[0]


def make_store(path, url):
    with Store(path, {"catalog": url}, create=True) as store:
        store.catalog.set(KEPT, "all along")
    return path


@pytest.fixture
def url(new_catalog):
    return new_catalog()


@pytest.fixture
def old(tmp_path, url):
    return make_store(tmp_path / "old", url)


def test_steps_are_applied_in_order_and_once_and_then_the_older_version_is_refused(old):
    with newer([ADD]):
        assert when_free(lambda: notes(old)) == NOTES[:1]
    with newer([ADD], [GROW]):
        assert when_free(lambda: notes(old)) == notes(old) == NOTES
    with pytest.raises(UsageError, match=r"Upgrade ckptfs\.$"):
        Store(old)


def test_a_new_catalog_gets_every_step_and_each_database_its_own_part(tmp_path, url):
    with newer([ADD, "UPDATE notes SET text = 'sqlite'", "UPDATE notes SET text = 'postgres'"], [GROW]):
        assert notes(make_store(tmp_path, url)) == [(1, "postgres" if url else "sqlite"), NOTES[1]]


def test_the_process_that_upgraded_shares_the_catalog(old):
    with newer([ADD]), when_free(lambda: Store(old)) as first:
        assert notes(old) == NOTES[:1]
        first.catalog.set(KEPT, "still")


def test_forgetting_a_volume_empties_the_tables_that_the_steps_leave(old):
    steps = [ADD], ["ALTER TABLE notes RENAME TO remarks; DROP TABLE loose"]
    with newer(*steps), when_free(lambda: Store(old)) as store, store.catalog.write() as tx:
        store.catalog.forget_volume()
        assert tx.rows("SELECT * FROM remarks") == []


def test_a_step_that_fails_undoes_those_before_it(old):
    steps = [ADD], ["DELETE FROM facts"], ["INSERT INTO nowhere VALUES (1)"]
    with newer(*steps), pytest.raises(CkptfsError, match=r"could not be upgraded.*nowhere.*as it was"):
        when_free(lambda: Store(old))
    Store(old).catalog.close()
    with newer([ADD], [GROW]):
        assert when_free(lambda: notes(old)) == NOTES


def test_processes_and_nodes_that_start_together_upgrade_once(old, url, tmp_path):
    (tmp_path / "file").touch()
    ckptfs("import", "--store", old, "--remote", tmp_path / "remote", tmp_path / "file")
    stores = [make_store(tmp_path / f"node{n}", url) if url else old for n in range(4)]
    slow = (
        "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 2e6) SELECT MAX(i) FROM n"
    )

    def status(store):
        command = newer_command([[ADD], [slow], [GROW]], "status", "--store", store)
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    with ThreadPoolExecutor(4) as pool:
        assert [(done.returncode, done.stderr) for done in pool.map(status, stores)] == [(0, "")] * 4
    with newer([ADD], [slow], [GROW]):
        assert notes(old) == NOTES


def test_a_kill_half_way_leaves_the_catalog_as_it_was(old, url, request):
    """The second step is endless. In SQLite it writes until the log shows it, and then only counts."""
    count = "WITH RECURSIVE n (i) AS (SELECT 2 UNION ALL SELECT i + 1 FROM n)"
    asleep = "FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    endless = [
        "DELETE FROM facts",
        f"{count} INSERT INTO notes SELECT i, zeroblob(9000) FROM n LIMIT 1000; {count} SELECT MAX(i) FROM n",
        "SELECT pg_sleep(200)",
    ]

    def is_half_way():
        if url:
            return request.getfixturevalue("postgres").sql(f"SELECT pid {asleep}")
        return sum(log.stat().st_size for log in old.glob("catalog.db-wal")) > 1 << 20

    command = newer_command([[ADD], endless], "status", "--store", old)
    with subprocess.Popen(command) as process:
        try:
            eventually(is_half_way)
        finally:
            process.kill()
    if url:  # The server would finish the statement before it noticed.
        request.getfixturevalue("postgres").sql(f"SELECT pg_cancel_backend(pid) {asleep}")
    Store(old).catalog.close()
    with newer([ADD], [GROW]):
        assert when_free(lambda: notes(old)) == NOTES


@pytest.mark.slow(on="postgres")
def test_an_older_mount_is_left_to_work_and_the_way_out_that_is_named_loses_nothing(new_node, url, tmp_path):
    node = new_node(env={"CKPTFS_CATALOG": url or ""})
    node.mount()
    command = newer_command([[ADD]], "ls", "--store", node.store)
    refused = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert refused.returncode == 3 and "an older ckptfs is using it" in refused.stderr
    (node / "file").write_text("saved after the refusal")
    subprocess.run(["fusermount3", "-u", node.dir], check=True, timeout=30)
    eventually(lambda: not node.pids())
    subprocess.run(command, check=True, timeout=60)
    ckptfs("restore", "--remote", node.remote, "file", tmp_path / "out")
    assert (tmp_path / "out").read_text() == "saved after the refusal"
    assert "Upgrade ckptfs" in node.mount(code=2).stderr


def test_an_older_command_that_only_reads_holds_the_upgrade_off(old):
    with Store(old), newer([ADD]), pytest.raises(Held, match="older ckptfs"):
        Store(old)


def test_a_node_without_a_session_holds_the_upgrade_off_for_a_lease_with_the_server_up(tmp_path):
    with postgres_server() as server, Store(tmp_path, {"catalog": server.url}, create=True) as node:
        node.catalog.set(KEPT, "all along")
        node.catalog.nodes.join(3600, impatient=False)
        server.sql("UPDATE nodes SET seen_at = seen_at - 7200")
        server.restart()
        with newer([ADD]):
            with pytest.raises(Held, match="older ckptfs"):
                Store(tmp_path)
            server.sql("UPDATE nodes SET lease = 0.001")
            assert notes(tmp_path) == NOTES[:1]


def test_a_node_that_was_cut_off_during_an_upgrade_writes_no_more(tmp_path, postgres, catalog_url):
    with Store(tmp_path, {"catalog": catalog_url}, create=True) as store, store.catalog.lock(Lock.GC):
        postgres.sql("UPDATE ckptfs_format SET version = version + 1", catalog_url)
        with pytest.raises(UsageError, match="Upgrade ckptfs"):
            store.catalog.set(LATE, True)
        assert store.catalog.get(LATE) is None


def test_a_store_whose_maker_died_before_it_recorded_the_format_opens(tmp_path):
    with closing(sqlite3.connect(tmp_path / "catalog.db")) as database:
        database.executescript(schema.STEPS[0].both)
    with newer([ADD]):
        assert notes(make_store(tmp_path, None)) == NOTES[:1]
