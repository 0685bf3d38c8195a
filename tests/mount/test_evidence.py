"""What a mount records of who wrote each file, and of how their job ended."""

import os
import select
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support.live import Live, live, opened, rename2
from support.mounts import CKPTFS, eventually
from support.namespaces import require_namespaces
from support.old_kernel import old_kernel

from ckptfs.catalog.jobs import new_id
from ckptfs.linux import processes
from ckptfs.repository.evidence import Ending, Mark, Origin
from ckptfs.store.endings import await_endings, leading_a_job
from ckptfs.store.store import Store

needs_exit_status = pytest.mark.skipif(not processes.kernel_tells_endings(), reason="needs Linux 6.15")
PAUSE = "echo paused; read _"
"""A line of a script that waits for the test."""


class Script:
    """A shell that leads a process group. It is given the directory to work in as $1."""

    def __init__(self, directory, text, before=(), env=None):
        self.process = subprocess.Popen(
            [*map(str, before), "bash", "-c", f'cd "$1"; {text}', "-", directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            bufsize=0,
            env=os.environ | (env or {}),
        )

    def paused(self):
        assert select.select([self.process.stdout], [], [], 60)[0]
        assert self.process.stdout.readline() == b"paused\n"

    def go_on(self):
        self.process.stdin.write(b"\n")

    def end(self):
        self.process.communicate(timeout=60)
        return self.process.returncode


@contextmanager
def started(*arguments, **options):
    script = Script(*arguments, **options)
    with script.process:
        try:
            yield script
        finally:
            if script.process.returncode is None:
                os.killpg(script.process.pid, signal.SIGKILL)


def play(*arguments, **options):
    with started(*arguments, **options) as script:
        return script.end()


def python(code):
    return f'{sys.executable} -S -c "import os; {code}"'


def origin(mount, path):
    """That of a file's version, and of the inode of anything else."""
    jobs, inode = mount.catalog.jobs, mount.inode(path)
    if inode.is_file:
        return jobs.origins_of_versions([version := mount.version(path).id]).get(version)
    return jobs.origins_of_inodes([inode.id]).get(inode.id)


def job(mount, path):
    return mount.catalog.jobs.among([number := origin(mount, path).job])[number]


def ending(mount, path):
    await_endings(mount.store)
    return job(mount, path).ending


@contextmanager
def inside(node):
    with Store(node.store) as store:
        yield Live(node, store)


def under_run(node):
    return {
        "before": [CKPTFS, "run", node.dir, "--store", node.store, "--remote", node.remote, "--"],
        "env": node.env,
    }


@needs_exit_status
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("echo > a", Ending.WELL),
        ("touch a; true", Ending.WELL),
        ("touch a; false; true", Ending.WELL),  # What fails has written nothing.
        ("touch a; exit 3", Ending.FAILED),
        ("touch a; kill -9 $$", Ending.FAILED),
        ("(echo > a; exit 3); true", Ending.FAILED),
        ("(echo > a; kill -9 $BASHPID); true", Ending.FAILED),
    ],
)
def test_a_job_ends_as_its_leader_and_its_writers_did(mount, top, text, expected):
    before = mount.catalog.last_id()
    play(top, text)
    assert ending(mount, top / "a") is expected
    found = job(mount, top / "a")
    assert before < found.started < mount.version(top / "a").id and found.started < found.ended
    assert found.process and not processes.is_alive(found.process)


@needs_exit_status
def test_a_leader_that_nobody_reaps_has_ended_all_the_same(mount, top):
    with started(top, "touch a; exit 3") as script:
        os.waitid(os.P_PID, script.process.pid, os.WEXITED | os.WNOWAIT)
        assert ending(mount, top / "a") is Ending.FAILED
        assert not processes.is_alive(job(mount, top / "a").process)


@needs_exit_status
def test_an_ending_reaches_the_catalog_and_the_journal_unasked(mount, top, paused):
    with started(top, f"echo > a; {PAUSE}") as script:
        script.paused()
        assert job(mount, top / "a").ending is Ending.RUNNING
        before = mount.catalog.last_id()
        script.end()
    eventually(lambda: job(mount, top / "a").ending.is_final)
    assert mount.catalog.changes.newest(urgent=True) > before


@needs_exit_status
def test_a_job_is_idle_from_a_sync_until_it_writes_again(mount, top):
    with started(top, f"touch a; {PAUSE}; (echo > b; {PAUSE}); exit 1") as script:
        script.paused()
        mount.sync()
        assert job(mount, top / "a").ending is Ending.IDLE
        script.go_on()
        script.paused()
        assert ending(mount, top / "a") is Ending.RUNNING
        script.end()
    assert origin(mount, top / "a").job == origin(mount, top / "b").job
    assert ending(mount, top / "a") is Ending.FAILED


@needs_exit_status
def test_a_failed_job_runs_until_its_last_writer_ends_and_a_restart_is_another(mount, top):
    survivor = f"(echo > survivor; (echo > crash; exit 1); touch restart; echo > late; {PAUSE})"
    with started(top, f"{survivor}; {PAUSE}; true") as script:
        script.paused()
        jobs = [origin(mount, top / name).job for name in ("survivor", "crash", "late", "restart")]
        assert jobs[0] == jobs[1] == jobs[2] != jobs[3]
        assert ending(mount, top / "crash") is Ending.RUNNING
        script.go_on()
        script.paused()
        assert ending(mount, top / "crash") is Ending.FAILED
        script.end()
    assert ending(mount, top / "restart") is Ending.WELL


@needs_exit_status
def test_without_a_leader_the_writers_decide(mount, top):
    with started(top, "(read _; echo > a; exit 0) <&0 &") as script:
        script.process.wait(60)
        script.end()
    eventually(lambda: ending(mount, top / "a") is Ending.WELL)


@needs_exit_status
def test_a_new_worker_changes_nothing(mount, top):
    with started(top, f"echo > a; {PAUSE}; echo > b") as script:
        script.paused()
        os.kill(mount.node.pids()["worker"], signal.SIGKILL)
        script.end()
    assert origin(mount, top / "a") == origin(mount, top / "b")
    assert ending(mount, top / "a") is Ending.WELL


def test_threads_write_as_their_process(mount, top):
    (top / "a").write_text("a")
    (thread := threading.Thread(target=(top / "b").write_text, args=("b",))).start()
    thread.join()
    assert origin(mount, top / "a") == origin(mount, top / "b")
    assert origin(mount, top / "b").pid == os.getpid()
    assert processes.is_alive(job(mount, top / "a").process)


OPEN = "fd = os.open('a', os.O_RDWR | os.O_CREAT)"


@pytest.mark.parametrize(
    ("text", "marks"),
    [
        ("echo x > a", 0),
        ("touch a", 0),
        ("(exec > a; echo x; kill -9 $BASHPID)", Mark.LEFT_OPEN),
        ("(exec 3> a; echo x >&3; exec 4>&3 3>&-; kill -9 $BASHPID)", 0),
        ("exec 3> a; (echo x >&3; kill -9 $BASHPID); exec 3>&-", 0),
        (python(f"{OPEN}; os.write(fd, b'x')"), Mark.LEFT_OPEN),
        (python(f"{OPEN}; os.write(fd, b'x'); os.execvp('true', ['true'])"), 0),
        ("echo xy > a; " + python(f"{OPEN}; os.write(fd, b'z')"), Mark.LEFT_OPEN | Mark.IN_PLACE),
        ("echo xy > a; " + python(f"{OPEN}; os.ftruncate(fd, 0); os.write(fd, b'z')"), Mark.LEFT_OPEN),
        (
            "echo xy > a; " + python(f"{OPEN}; os.write(fd, b'z'); os.utime('/proc/self/fd/3', (1, 1))"),
            Mark.LEFT_OPEN,
        ),
        ("echo xy > a; " + python("os.truncate('a', 1)"), 0),
        (python(f"{OPEN}; os.write(fd, b'x'); os.ftruncate(fd, 1 << 23); os.close(fd)"), Mark.UNFILLED),
        (python(f"{OPEN}; os.posix_fallocate(fd, 0, 1 << 23); os.close(fd)"), Mark.UNFILLED),
        (python(f"{OPEN}; os.posix_fallocate(fd, 0, 9999); os.write(fd, bytes(9999)); os.close(fd)"), 0),
        ("echo x > b; cp b a", Mark.COPIED),
        ("cp /etc/passwd a; echo x >> a", 0),
    ],
    ids=lambda value: value.rpartition("import os; ")[2] if isinstance(value, str) else None,
)
def test_marks(mount, top, text, marks):
    play(top, text)
    assert origin(mount, top / "a").marks == marks


def test_a_file_has_the_origin_of_whoever_last_changed_it(mount, top):
    for name in ("kept", "edited"):
        (top / name).write_text("old")
    ours = origin(mount, top / "kept")
    play(top, "cat kept; chmod 600 kept; mv kept moved; ln moved linked; ln -s moved link; echo x 1<> edited")
    assert origin(mount, top / "linked") == ours
    assert origin(mount, top / "edited").job == origin(mount, top / "link").job != ours.job
    assert (
        mount.catalog.jobs.origins_of_versions(
            [mount.catalog.versions.clone(mount.version(top / "edited").id, None)]
        )
        == {}
    )


def test_a_directory_has_the_origin_of_whoever_last_took_from_it_or_renamed_it(mount, top):
    names = ["added", "within", "replaced", "removed", "left", "old", "x", "y"]
    play(top, f"for d in {' '.join(names)}; do mkdir $d; touch $d/a $d/b; done")
    theirs = origin(mount, top / "added").job
    (top / "added/c").touch()
    (top / "within/a").rename(top / "within/b")
    (top / "left/a").rename(top / "replaced/a")
    (top / "removed/a").unlink()
    (top / "old").rename(top / "new")
    rename2(top / "x", top / "y", 2)
    found = {name: origin(mount, top / name) for name in os.listdir(top)}
    assert {name for name in found if found[name].job == theirs} == {"added", "within", "replaced"}
    assert {name for name in found if found[name].marks} == {"new", "x", "y"}
    assert found["new"] == origin(mount, top / "added/c")._replace(marks=Mark.RENAMED)


def test_an_import_is_one_job(mount, top, tmp_path):
    (tmp_path / "source/inner").mkdir(parents=True)
    (tmp_path / "source/inner/a").write_text("a")
    mount.node("import", tmp_path / "source", top.name)
    eventually((top / "inner/a").exists)
    (only,) = {origin(mount, path) for path in (top, top / "inner", top / "inner/a")}
    assert only.marks == Mark.COPIED
    found = job(mount, top)
    assert found.ending is Ending.IMPORTED and found.started < mount.version(top / "inner/a").id < found.ended


def test_only_old_jobs_that_nothing_refers_to_are_forgotten(tmp_path):
    with Store(tmp_path, create=True) as store:
        jobs, (running, used, old, *recent) = store.catalog.jobs, [new_id() for _ in range(1003)]
        with store.catalog.write():
            jobs.record(running, Ending.RUNNING)
            store.catalog.versions.add(0, None, None, Origin(used, 1))
            for each in (used, old, *recent):
                jobs.record(each, Ending.WELL)
        jobs.trim()
        assert jobs.among([running, used, old, *recent]).keys() == {running, used, *recent}


def test_a_failed_write_marks_its_file(tmp_path, bad_disk):
    with live(tmp_path, "--no-passthrough", env=bad_disk.env) as mount:
        with opened(mount.dir / "a", os.O_WRONLY | os.O_CREAT) as fd:
            bad_disk.fail("write", once=True)
            with pytest.raises(OSError):
                os.write(fd, b"lost")
            os.write(fd, b"written")
        assert origin(mount, mount.dir / "a").marks == Mark.WRITE_FAILED
        (mount.dir / "a").write_text("anew")
        assert origin(mount, mount.dir / "a").marks == 0


@needs_exit_status
def test_an_unmount_and_a_crash(node):
    with (
        started(node.dir, f"touch idle; cd /; {PAUSE}") as idle,
        started(node.dir, f"echo > detached; cd /; {PAUSE}") as detached,
        inside(node) as mount,
    ):
        idle.paused(), detached.paused()
        subprocess.run(["fusermount3", "-u", node.dir], check=True, timeout=60)
        eventually(lambda: not node.pids())
        assert not mount.catalog.changes.newest(urgent=True)
        node.mount()
        with started(node.dir, f"echo x > closed; exec 3> open; echo x >&3; {PAUSE}; cd /") as lost:
            lost.paused()
            (node / "unclosed").touch()
            with suppress(OSError), opened(node / "unclosed", os.O_WRONLY | os.O_APPEND) as fd:
                os.write(fd, b"x")
                node.clear()
        node.mount()
        expected = {"idle": Ending.WELL, "detached": Ending.DETACHED, "closed": Ending.LOST}
        assert {name: ending(mount, node / name) for name in expected} == expected
        assert processes.is_alive(job(mount, node / "detached").process)
        assert [origin(mount, node / name).marks for name in ("closed", "unclosed")] == [0, Mark.LEFT_OPEN]


@pytest.fixture(scope="module", params=["without exit status", "without pidfds"])
def old(request, tmp_path_factory):
    top = tmp_path_factory.mktemp("old")
    with live(top, env=old_kernel(top / "kernel", pidfds=request.param != "without pidfds")) as mounted:
        yield mounted


def test_an_old_kernel_leaves_the_ending_unknown(old):
    with started(old.dir, f"touch plain; {PAUSE}") as script:
        script.paused()
        assert ending(old, old.dir / "plain") is Ending.RUNNING
        script.end()
    eventually(lambda: job(old, old.dir / "plain").ending is Ending.UNKNOWN)


@pytest.mark.slow(on="without pidfds")
def test_run_knows_the_ending_on_an_old_kernel(old):
    orphan = "(setsid bash -c 'read _; touch orphan; echo paused' <&0 &)"
    with started(
        old.dir,
        f"touch well; {orphan}; echo paused; until [ -e end ]; do sleep 0.05; done",
        **under_run(old.node),
    ) as script:
        script.paused()
        script.go_on()
        script.paused()
        assert play(old.dir, "touch failed; exit 3", **under_run(old.node)) == 3
        (old.dir / "end").touch()
        assert script.end() == 0
    assert origin(old, old.dir / "orphan").job == origin(old, old.dir / "well").job
    assert [job(old, old.dir / name).ending for name in ("well", "failed")] == [Ending.WELL, Ending.FAILED]


def test_a_job_that_run_passed_a_signal_has_failed(new_node):
    node = new_node()
    text = "trap 'exit 0' USR1; touch a; echo paused; while :; do sleep 0.05; done"
    with started(node.dir, text, **under_run(node)) as script:
        script.paused()
        script.process.send_signal(signal.SIGUSR1)
        assert script.end() == 0
    with inside(node) as mount:
        assert job(mount, node / "a").ending is Ending.FAILED


@needs_exit_status
def test_a_restart_under_run_is_another_job(new_node):
    node = new_node()
    assert play(node.dir, "(echo > first; exit 1); touch second", **under_run(node)) == 0
    with inside(node) as mount:
        assert [job(mount, node / name).ending for name in ("first", "second")] == [
            Ending.FAILED,
            Ending.WELL,
        ]


OWN_PIDS = ["unshare", "--pid", "--fork", "--kill-child"]
FORGET_MOUNTS = "umount --all --lazy --no-canonicalize --types fuse.ckptfs"
"""In a private mount namespace, whose copies of other tests' mounts would keep those alive."""


@pytest.mark.slow(on="without pidfds")
def test_a_run_in_an_inner_pid_namespace_is_known(old):
    require_namespaces()
    options = under_run(old.node)
    options["before"] = [*OWN_PIDS, *options["before"]]
    assert play(old.dir, "touch inner; true", **options) == 0
    assert job(old, old.dir / "inner").ending is Ending.WELL


def test_writers_that_the_mount_cannot_see(new_node):
    require_namespaces()
    node = new_node()
    command = f'"{CKPTFS}" mount "{node.dir}" --store "{node.store}"'
    mounting = f"{FORGET_MOUNTS}; mount -t proc proc /proc && {command} && {PAUSE}"
    with started("/", mounting, before=[*OWN_PIDS, "--mount", "--propagation", "private"]) as container:
        container.paused()
        entering = ["nsenter", "--mount", f"--target={container.process.pid}"]
        assert play(node.dir, "touch plain; true", before=entering) == 0
        view = Path(f"/proc/{container.process.pid}/root{node.dir}")
        with inside(node) as mount:
            with leading_a_job(mount.store) as report:
                (view / "led").touch()
                report(True)
            assert [ending(mount, node / name) for name in ("plain", "led")] == [Ending.RUNNING, Ending.WELL]
            subprocess.run([*entering, "umount", node.dir], check=True, timeout=60)
            eventually(lambda: job(mount, node / "plain").ending is Ending.UNKNOWN)
