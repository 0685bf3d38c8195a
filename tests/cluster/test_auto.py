"""`--catalog auto`, with real servers and mounts."""

import os
import shutil
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import quote

import psycopg
import pytest
from msgspec import msgpack
from support.cluster import Cluster
from support.mounts import CKPTFS, ckptfs, eventually
from support.nobody import NOBODY, as_nobody
from support.runs import weights
from sweeps.cluster_faults import AutoFaults

from ckptfs.catalog import private_access
from ckptfs.catalog.private_access import Login
from ckptfs.linux import mounttable
from ckptfs.repository import servers
from ckptfs.repository.certificate import new_certificate
from ckptfs.repository.encryption import new_key_text
from ckptfs.repository.schema import JoinRequest
from ckptfs.store.membership import Membership
from ckptfs.store.remotes import primary
from ckptfs_api import CkptfsError, open_volume
from ckptfs_lifecycle.cluster.hot_record import Record

pytestmark = pytest.mark.timeout(900)
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
CHECKPOINT = "run/step_1/model.safetensors"


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, "auto", settle_time="0s") as made:
        yield made


def save(node, name, seed):
    (node / name).parent.mkdir(parents=True, exist_ok=True)
    (node / name).write_bytes(data := weights(seed, count=20_000))
    return data


def run(stack, node, script):
    command = [CKPTFS, "run", node.dir, "--store", node.store, "--remote", node.remote, "--", "sh", "-c"]
    process = subprocess.Popen(
        [*command, script],
        env=os.environ | node.env,
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def leave(node):
    node.close()
    node.umount()


class TestTwoNodesOnAnEncryptedVolume:
    """These share one job, and the last ends it."""

    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, tmp_path_factory):
        top = tmp_path_factory.mktemp("auto")
        (top / "key").write_text(new_key_text())
        with Cluster(top, "auto", settle_time="0s", key_file=top / "key") as cluster:
            nodes = cluster.mount(2)
            (host,) = cluster.servers()
            nodes.remove(host)
            yield cluster, host, nodes[0]

    def test_the_server_takes_only_tls_on_one_address_and_its_certificate_is_pinned(self, job, tmp_path):
        known = Membership.read(job[2].store)
        with psycopg.connect(known.url_in(job[2].store)) as connection:
            assert connection.execute("SHOW listen_addresses").fetchall() == [("127.0.0.1",)]
        with pytest.raises(psycopg.OperationalError, match="no encryption"):
            psycopg.connect(known.url, sslmode="disable")
        (tmp_path / "catalog.crt").write_text(new_certificate(f"ckptfs {known.database}")[0])
        with pytest.raises(psycopg.OperationalError, match="certificate verify failed"):
            psycopg.connect(known.url_in(tmp_path))
        assert private_access.answers(known.url_in(job[2].store))
        assert not private_access.answers(known.url_in(tmp_path))

    def test_no_node_is_a_superuser_and_the_server_is_not_root(self, job):
        for node in job[1:]:
            with private_access.connect(Membership.read(node.store).url_in(node.store)) as connection:
                powers = "rolsuper OR rolcreaterole OR rolcreatedb OR rolreplication OR rolbypassrls"
                query = f"SELECT rolname, {powers} FROM pg_roles WHERE pg_has_role(oid, 'MEMBER')"
                roles = dict(connection.execute(query).fetchall())
                assert roles == {"ckptfs": False, "pg_signal_backend": False}
                with pytest.raises(psycopg.errors.InsufficientPrivilege):
                    connection.execute("SET ROLE admin")
        assert all(os.stat(f"/proc/{pid}").st_uid for pid in job[1].postgres_pids()[:1])

    def test_what_a_node_writes_to_join_is_no_password(self, job):
        cluster, host, other = job
        number, server = servers.newest(repository := primary(other.opened))

        def connect(login):
            url = private_access.pinned(login.url(server.address, server.port), other.store / "catalog.crt")
            return psycopg.connect(url)

        careless, login = Login.new(), Login.new()
        servers.ask_to_join(repository, number, JoinRequest(careless.user, careless.password, "careless"))
        servers.ask_to_join(
            repository, number, JoinRequest(login.user, verifier := login.verifier(), "third")
        )
        eventually(lambda: "Let third in" in host.log and "is not a request" in host.log)
        for refused in (careless, login._replace(password=quote(verifier, safe=""))):
            with pytest.raises(psycopg.OperationalError):
                connect(refused)
        connect(login).close()
        stored = b"".join(path.read_bytes() for path in cluster.remote.rglob("*") if path.is_file())
        password = Login.in_url(Membership.read(other.store).url).password
        assert password not in host.log + other.log and b"ckptfs-sealed" in stored
        assert not any(
            secret.encode() in stored for secret in (password, "127.0.0.1", "SCRAM", "CERTIFICATE")
        )

    def test_the_server_stops_with_the_last_node_and_the_next_job_keeps_the_hot_files(self, job):
        cluster, host, other = job
        data = save(other, CHECKPOINT, 1)
        assert (host / CHECKPOINT).read_bytes() == data
        other("pin", other / "run/step_1")
        leave(host)
        assert cluster.servers() == [host]
        inode = other.hot_file(data).stat().st_ino
        leave(other)
        eventually(lambda: not cluster.servers())

        assert [(each["state"], each["pinned"]) for each in other.json("ls")] == [("durable", True)]
        assert not cluster.servers()
        other("mount", other.dir)
        assert cluster.servers() == [other] and not other.set_aside()
        assert other.hot_file(data).stat().st_ino == inode
        shutil.rmtree(cluster.remote / "packs")
        assert (other / CHECKPOINT).read_bytes() == data


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "Pass --remote"),
        (["--remote", "{}/remote", "--read-only"], "no --catalog"),
        (["--remote", "{}/mnt/remote"], "inside the mount point"),
    ],
)
@pytest.mark.slow
def test_a_mistake_starts_no_server_and_makes_no_volume(cluster, tmp_path, flags, said):
    node = cluster.new()
    done = node("mount", node.dir, *(flag.format(node.dir.parent) for flag in flags), code=2)
    assert said in done.stderr and not cluster.servers() and not list(tmp_path.rglob("ckptfs.json"))


@pytest.mark.slow
@pytest.mark.parametrize("started_by", ["this job", "the last job"])
def test_the_hosts_run_outlasts_the_others_and_leaves_nothing_behind(cluster, started_by):
    host, other = cluster.new(), cluster.new()
    with ExitStack() as stack, ExitStack() as last_job:
        if started_by == "the last job":
            host.mount()
            last_job.enter_context(private_access.connect(Membership.read(host.store).url_in(host.store)))
            leave(host)
        first = run(stack, host, f"echo a > {host / 'a'}; read _ || true")
        eventually(lambda: (host / "a").exists(), 200)
        second = run(stack, other, f"echo b > {other / 'b'}; read _ || cp {other / 'a'} {other / 'c'}")
        eventually(lambda: (host / "b").exists(), 200)
        last_job.close()
        first.stdin.close()
        assert any("This node has the catalog" in line for line in first.stderr)
        first.terminate()
        second.stdin.close()
        assert (second.wait(200), first.wait(200)) == (0, 0)
    assert not cluster.servers()
    host("restore", "c", cluster.top / "c")
    assert (cluster.top / "c").read_text() == "a\n"


@pytest.mark.slow
def test_a_mount_outlives_any_end_of_the_server_and_the_server_no_end_of_the_mount(cluster):
    (node,) = cluster.mount(1)
    ends = [("host", signal.SIGKILL), *(("postgres", number) for number in (signal.SIGKILL, signal.SIGTERM))]
    for index, (whom, number) in enumerate([*ends, ("everything", signal.SIGTERM)]):
        data, before = save(node, f"file-{index}", index), node.postgres_pids()
        victims = {"host": [node.pids()["host"]], "postgres": before[:1]}
        for pid in victims.get(whom, [node.pids()["host"], *before]):
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        eventually(lambda old=before: (now := node.postgres_pids()) and not set(now) & set(old), 120)
        node.sync()
        assert (node / f"file-{index}").read_bytes() == data
    node.signal(signal.SIGKILL, "daemon", "worker", "mover")
    eventually(lambda: not cluster.servers(), 120)


@pytest.mark.slow
def test_a_job_that_is_killed_everywhere_keeps_saves_that_were_not_uploaded(cluster):
    (host,), (other,) = cluster.mount(1), cluster.mount(1)
    other.signal(signal.SIGSTOP, "mover")
    data = save(other, "file", 1)
    assert (host / "file").stat().st_size == len(data)
    for node in (other, host):
        node.clear()
    eventually(lambda: not cluster.servers())
    assert "Run `ckptfs sync` there" in other.sync(code=3).stderr
    with ThreadPoolExecutor() as pool:
        mounting = pool.submit(host.mount)
        eventually(host.postgres_pids, 120)
        other.mount()
        mounting.result()
    assert (host / "file").read_bytes() == data and not other.set_aside()


@pytest.mark.slow
def test_after_the_host_is_lost_only_what_was_not_durable_is_set_aside(cluster):
    (host,), (other,) = cluster.mount(1), cluster.mount(1)
    kept = save(other, CHECKPOINT, 1)
    other.sync()
    (record,) = other.store.glob("*.record")
    eventually(
        lambda: any(e.is_spare for e in msgpack.decode(record.read_bytes(), type=Record).files.values())
    )
    other.signal(signal.SIGSTOP, "mover")
    lost = save(other, "late", 2)
    host.destroy()
    other.signal(signal.SIGCONT, "mover")
    assert "If its node is lost" in other.umount(code=3, timeout=300).stderr
    assert not mounttable.ckptfs_at(other.dir)
    eventually(lambda: not other.pids(), 120)

    assert "may never have been uploaded" in other("sync", "--take-expired", code=1, timeout=300).stderr
    assert list(other.set_aside().values()) == [lost] and other.hot_file(kept)
    assert "Freed 0 B" not in other("evict").stdout and not other.hot_file(kept)
    assert not cluster.servers() and other.states() == {"run/step_1": "durable"}


@pytest.mark.slow
def test_the_api_does_not_call_durable_what_a_dead_node_never_uploaded(cluster):
    (host,), (other,) = cluster.mount(1), cluster.mount(1)
    other.signal(signal.SIGSTOP, "mover")
    lost = save(other, "late", 2)
    assert (host / "late").stat().st_size == len(lost)
    other.clear()
    eventually(lambda: not (host / "late").exists(), 120)
    host.umount(code=None, timeout=300)
    eventually(lambda: not cluster.servers() and not host.pids(), 120)

    with pytest.raises(CkptfsError, match="upload"):
        open_volume(store=other.store).sync()
    assert list(other.set_aside().values()) == [lost]


@pytest.mark.slow
def test_a_hot_file_that_a_later_job_deleted_goes(cluster):
    (first,) = cluster.mount(1)
    deleted, kept = save(first, "deleted", 1), save(first, "kept", 2)
    leave(first)
    (second,) = cluster.mount(1)
    (second / "deleted").unlink()
    second.sync()
    first.mount()
    assert first.hot_file(kept) and not first.hot_file(deleted) and not first.set_aside()
    assert cluster.servers() == [second] and not (first.store / "catalog.server").exists()


@pytest.mark.slow
@needs_root
@pytest.mark.parametrize("user", ["nobody", "root-of-a-user-namespace"])
def test_it_needs_no_root(user):
    with tempfile.TemporaryDirectory() as name:
        (top := Path(name)).chmod(0o755)
        (home := top / "home").mkdir()
        start = ["unshare", "--user", "--map-root-user", "--mount"]
        if user == "nobody":
            os.chown(home, NOBODY, NOBODY)
            start = as_nobody(top)
        command = [CKPTFS, "run", home / "mnt", "--store", home / "store", "--remote", home / "remote"]
        command += ["--catalog", "auto", "--catalog-address", "lo", "--", "cp", "/etc/passwd", home / "mnt"]
        env = os.environ | {"HOME": str(home)}
        done = subprocess.run(
            [*start, *command], env=env, cwd=top, capture_output=True, text=True, timeout=400
        )
        assert done.returncode == 0 and "Serving the catalog" in done.stderr, done.stderr
        ckptfs("restore", "passwd", top / "copy", "--remote", home / "remote")
        assert (top / "copy").read_bytes() == Path("/etc/passwd").read_bytes()


@pytest.mark.slow
def test_a_sample_of_random_faults(tmp_path, s3):
    with AutoFaults(tmp_path, s3, seed=3, nodes=2, lease=8) as faults:
        for fault in AutoFaults.kinds:
            faults.round(fault)
    assert faults.counts["databases lost"] + faults.counts["jobs restarted"] == 1
