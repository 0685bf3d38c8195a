"""Nodes die, pause and start; the server goes away. Leases are long, and the tests move the clock."""

import errno
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.cluster import outlive, save
from support.live import refused
from support.mounts import ckptfs, eventually, tree_of
from support.postgres import postgres_server
from support.proxy import Gate
from support.runs import files_of, weights
from sweeps.cluster_faults import FAULTS, Faults

from ckptfs.catalog.state import SYNC_WANTED
from ckptfs.repository.evidence import Ending
from ckptfs.repository.generation import State
from ckptfs_lifecycle.checkpoints.survey import survey


def test_a_leader_dies_with_a_shard_and_the_rest_go_on(new_cluster, postgres, s3, proxy, tmp_path):
    cluster = new_cluster(s3.url, s3.env, read_timeout="1s")
    doomed, survivor = nodes = cluster.new(proxy.env), cluster.new()
    for node in nodes:
        node.mount()
    save(nodes, 1)
    survivor.quick_sync()
    first = files_of(doomed / "run")

    proxy.inject(Gate(), method="PUT", key="packs/", times=99)
    save(nodes, 2)
    shutil.rmtree(survivor / "run/step_1")
    (doomed / "notes").write_text("only here")
    (doomed / "samples/step_2").mkdir(parents=True)  # It is only named like a checkpoint.
    (doomed / "samples/step_2/cat.png").write_text("a cat")
    save([survivor], 1, run="other")
    with refused(errno.EIO):
        (survivor / "run/step_2/shard-0.safetensors").read_bytes()
    assert survivor.states("run")["run/step_2"] in ("writing", "local")
    assert "not yet durable" in survivor("sync", "--timeout", "1s", code=1).stderr

    with ThreadPoolExecutor() as pool:
        asked = survivor.opened.catalog.get(SYNC_WANTED)
        syncing = pool.submit(survivor.sync, code=1)
        eventually(lambda: survivor.opened.catalog.get(SYNC_WANTED) > asked)
        doomed.kill()
        outlive(postgres, cluster, doomed)
        assert "It had not uploaded notes and 2 more" in syncing.result().stderr
    survivor.quick_sync()
    assert files_of(survivor / "run") == first and not (survivor / "notes").exists()
    assert survivor.states()["other/step_1"] == "durable"
    catalog = survivor.opened.catalog
    jobs = [catalog.tree.resolve(name).job for name in (b"samples", b"other")]
    assert [catalog.jobs.among(jobs)[job].ending for job in jobs] == [Ending.LOST, Ending.RUNNING]
    ckptfs("restore", "run", tmp_path / "copy", "--remote", s3.url, env=s3.env)
    assert files_of(tmp_path / "copy") == first

    proxy.heal()
    assert "went on without this node" in doomed.mount().stderr
    (aside,) = (doomed.store / "set-aside").iterdir()
    assert files_of(aside) == {
        "notes": b"only here",
        "samples/step_2/cat.png": b"a cat",
        "run/step_2/shard-0.safetensors": weights(("run", 2, 0)),
    }
    assert files_of(doomed / "run") == first


@pytest.mark.slow
def test_a_loss_before_a_sync_is_told_once_to_the_nodes_that_saved_the_rest(new_cluster, postgres, s3, proxy):
    cluster = new_cluster(s3.url, s3.env)
    (survivor,), doomed = cluster.mount(1), cluster.new(proxy.env)
    doomed.mount()
    proxy.inject(Gate(), method="PUT", key="packs/", times=99)
    save([doomed, survivor], 1)
    doomed.kill()
    outlive(postgres, cluster, doomed)
    eventually(lambda: not (survivor / "run/step_1").exists())
    assert "had not uploaded run/step_1/shard-0" in survivor.sync(code=1).stderr
    survivor.quick_sync()


@pytest.mark.parametrize("closed", [True, False])
@pytest.mark.slow(on="True")
def test_a_lost_save_that_is_half_overwritten_is_not_whole(new_cluster, postgres, s3, proxy, closed):
    def write(node, rank, attempt):
        (node / f"run/last/optim-{rank}.safetensors").write_bytes(weights((rank, attempt)))

    cluster = new_cluster(s3.url, s3.env)
    (survivor,), doomed = cluster.mount(1), cluster.new(proxy.env)
    doomed.mount()
    (survivor / "run/last").mkdir(parents=True)
    write(survivor, 0, 1)
    write(doomed, 1, 1)
    survivor.quick_sync()
    first = files_of(survivor / "run")

    proxy.inject(Gate(), method="PUT", key="packs/", times=99)
    write(survivor, 0, 2)
    write(doomed, 1, 2)
    with (survivor / "run/last/optim-1.safetensors").open("wb") as file:  # This hides the lost one.
        file.write(weights((1, 3)))
        if closed:
            file.close()
        doomed.kill()
        outlive(postgres, cluster, doomed)
        survivor.await_burial(doomed)
        survey(survivor.opened)
    survivor.sync(code=None)
    (survivor / "run/last/notes.txt").write_text("It is judged again.")
    assert "optim-0.safetensors was not written" in survivor("heal").stdout
    assert files_of(survivor / "run") == first
    survivor.quick_sync()
    assert not survivor.opened.catalog.generations.in_state(State.FROZEN)


def test_the_rest_of_a_lost_save_never_lands_in_the_one_before(new_cluster, postgres, s3, proxy):
    def write_shards(attempt):
        for rank, node in enumerate((survivor, doomed)):
            (node / f"run/last/optim-{rank}.safetensors").write_bytes(weights((rank, attempt)))

    cluster = new_cluster(s3.url, s3.env)
    (survivor,), doomed = cluster.mount(1), cluster.new(proxy.env)
    doomed.mount()
    (survivor / "run/last").mkdir(parents=True)
    write_shards(1)
    (survivor / "run/last/DONE").write_text("1")
    survivor.quick_sync()
    first = files_of(survivor / "run/last")
    (survivor / "run/step_2").mkdir()
    (survivor / "run/step_2/optim-0.safetensors").write_bytes(weights("published early"))
    survivor.quick_sync()

    proxy.inject(Gate(), method="PUT", key="packs/", times=99)
    (doomed / "run/step_2/optim-1.safetensors").write_bytes(weights("lost"))
    write_shards(2)
    doomed.kill()
    outlive(postgres, cluster, doomed)
    survivor.await_burial(doomed)
    survivor.sync(code=None)
    assert "step_2" in ckptfs("ls", "--remote", s3.url, env=s3.env).stdout  # A new node must judge it.
    (survivor / "run/last/DONE").write_text("2")
    survivor.sync(code=None)
    eventually(lambda: files_of(survivor / "run/last") == first)
    survivor.quick_sync()


def test_a_node_that_wakes_after_its_burial_can_change_nothing(new_cluster, postgres):
    cluster = new_cluster()
    sleeper, other = cluster.mount(2)
    (sleeper / "log").write_text("durable\n")
    other.quick_sync()
    log = (sleeper / "log").open("ab", buffering=0)
    log.write(b"never closed\n")
    with sleeper.stopped():
        outlive(postgres, cluster, sleeper)
        other.await_burial(sleeper)
        with (other / "log").open("a") as file:
            file.write("carried on\n")
        other.quick_sync()
    with refused(errno.EIO, errno.EBADF):
        log.close()
    with refused(errno.EIO):
        (sleeper / "log").unlink()
    assert "went on without it" in sleeper("sync", code=3).stderr
    assert [node["state"] for node in other.json("status")["nodes"] if not node["self"]] == ["dead"]
    assert (other / "log").read_text() == "durable\ncarried on\n"


def test_a_starting_node_spares_a_slow_save_and_heals_that_of_a_job_that_ended(new_cluster):
    cluster = new_cluster()
    (saver,) = cluster.mount(1)
    save([saver, saver], 1)
    script = "mkdir step_2; cp step_1/shard-0.safetensors step_2; echo; read _; exit 9"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(script, shell=True, cwd=saver / "run", process_group=0, **pipes) as job:
        job.stdout.readline()
        held = saver.opened.catalog  # A starting node does not wait for a living job's uploads.
        eventually(lambda: not (held.tree.at_work() or held.versions.unstored()))
        late = cluster.new()
        assert "may be saving in run" in late.mount().stderr
        assert (late / "run/step_2").exists()
    saver("run", saver.dir, "--", "true")
    assert late.states() == {"run/step_1": "durable", "run/step_2": "quarantined"}


def test_calls_wait_for_the_server_and_then_fail_and_nothing_is_lost(new_cluster):
    with postgres_server() as server:
        cluster = new_cluster(catalog=server.catalog(), catalog_timeout="3s")
        (node,) = cluster.mount(1)
        with (node / "f").open("wb", buffering=0) as file, ThreadPoolExecutor() as pool:
            server.stop(crash=True)
            with refused(errno.EIO):
                (node / "d").mkdir()
            file.write(b"written while it was away")
            server.start()
            server.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name <> ''")
            assert not (node / "d").exists()
            server.stop()
            waiting = pool.submit((node / "d").mkdir)
            time.sleep(0.2)
            assert not waiting.done()
            server.start()
            waiting.result()
        node.umount()
        assert server.password not in node.log
    ckptfs("restore", "f", cluster.top / "copy", "--remote", node.remote)
    assert (cluster.top / "copy").read_bytes() == b"written while it was away"


@pytest.mark.slow
def test_the_remote_alone_moves_a_volume_between_catalogs(new_node, new_cluster, postgres):
    single = new_node()
    single.mount()
    save([single], 1, run="alone")
    single.umount()
    assert "catalog of its own" in single.mount("--catalog", postgres.catalog(), code=2).stderr

    cluster = new_cluster(single.remote)
    nodes = cluster.mount(2, "--must-exist")
    save(nodes, 1)
    nodes[0].quick_sync()
    saved = tree_of(nodes[1].dir)
    assert (
        "The other nodes use"
        in cluster.new()("mount", cluster.top / "m", "--remote", cluster.top / "r", code=2).stderr
    )
    for node in nodes:
        node.clear()

    reborn = nodes[0]
    reborn.env["CKPTFS_CATALOG"] = postgres.catalog()  # The database is lost.
    assert "belongs to another catalog" in reborn("ls", code=2).stderr
    assert "had another catalog" in reborn.mount("--takeover").stderr
    assert tree_of(reborn.dir) == saved and set(reborn.states().values()) == {"durable"}
    assert any(reborn.store.glob("set-aside/*/hot/*"))
    reborn.umount()

    last = new_node()
    assert last.mount().stderr == ""
    assert tree_of(last.dir) == saved


@pytest.mark.parametrize(
    ("url", "flags", "code", "words"),
    [
        ("mysql://u:hunter2@127.0.0.1/db", ["--remote", "r"], 2, "not a PostgreSQL URL"),
        ("postgresql://u:hun@ter2@127.0.0.1/db", ["--remote", "r"], 2, "cannot be read"),
        ("postgresql://u:hunter2%zz@127.0.0.1/db", ["--remote", "r"], 2, "cannot be read"),
        (
            "postgresql://ckptfs:hunter2@127.0.0.1:{port}/postgres",
            ["--remote", "r"],
            3,
            "authentication failed",
        ),
        ("{good}", [], 2, "Pass --remote"),
        ("{good}", ["--remote", "r", "--read-only"], 2, "read-only"),
    ],
)
def test_bad_input_is_refused_without_the_password(postgres, tmp_path, url, flags, code, words):
    url = url.format(port=postgres.port, good=postgres.catalog())
    said = ckptfs("mount", "m", "--store", "s", f"--catalog={url}", *flags, code=code, cwd=tmp_path).stderr
    assert words in said and "ter2" not in said and postgres.password not in said
    assert not (tmp_path / "r").exists()


@pytest.mark.slow
def test_a_sample_of_random_faults(tmp_path, s3):
    with postgres_server() as server, Faults(tmp_path, server, s3, seed=3, nodes=2, lease=4) as faults:
        for fault in FAULTS:
            faults.round(fault)
    assert faults.counts["gcs"]
