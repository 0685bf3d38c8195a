"""Seeded kills of every ckptfs process beside a job that saves, checked against the eight promises.

A round has one kind of fault and a few kills. It may end by losing the relay, the power, the node, the
catalog or the primary.
The seed fixes the choices; how the processes interleave is up to the machine.
"""

import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from support.bad_disk import BadDisk
from support.disks import Disk
from support.indexes import small_index_env
from support.live import MODES
from support.mounts import CKPTFS, Node, ckptfs, eventually
from support.proxy import PASSING_FAULTS, Credentials, Gate, fault_proxy
from support.stress_models import Model, write

from ckptfs.catalog.state import BOOT
from ckptfs.store.store import Store
from sweeps.chaos_checks import Checks
from sweeps.chaos_job import Job
from sweeps.chaos_runs import Broken, require

FAULTS = {"no fault": 40, "S3 errors": 36, "timeout": 2, "outage": 10, "full disk": 12}
FAULTS |= {"bad disk": 24, "expired keys": 10}
VICTIMS = {"worker": 42, "mover": 28, "command": 30}
ENDINGS = {"none": 40, "relay": 18, "power": 22, "node": 6, "catalog": 12, "primary": 12}
DISK_FAULTS = [("read", "hot", False), ("read", "hot", True), ("write", "hot", True), ("fsync", "hot", True)]
DISK_FAULTS += [("read", "catalog", True), ("write", "catalog", True), ("fsync", "catalog", True)]
LARGE_SHARE, LARGE_BYTES = 0.12, (200 << 20, 400 << 20)
COMMANDS = ["gc"] * 4 + ["prune --keep-last 1", "heal", "evict", "prefetch", "verify --repair --read-data"]
COMMANDS += ["import", "pin overwriting/last"]
UNMOUNTED = ["mount", "mount", "sync", "gc", "heal"]
CONFIG = 'grace = 0\nmax_unused = 0\nmaintenance_interval = "off"\nspace_wait = 0\nthreads = 2\n'


class Chaos:
    def __init__(self, directory, bucket, seed, env=None):
        self.directory, self.bucket, self.chance = Path(directory), bucket, random.Random(seed)
        self._index_env = small_index_env() if seed % 2 else {}
        self.disk, self.job = Disk(self.directory / "disk", 2 << 30), Job(self.directory / "mnt", seed)
        self._replicas = (f"replica-{number}" for number in itertools.count())
        self.replica = next(self._replicas)
        self.kills, self.counts, self.trail, self._env = Counter(), Counter(), [], env or {}

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(self.disk)
            self.proxy = stack.enter_context(fault_proxy(self.bucket))
            self.keys, self.bad_disk = (
                Credentials(self.proxy, self.directory / "keys"),
                BadDisk(self.directory / "shim"),
            )
            env = self.keys.env | self.bad_disk.env | self._index_env | self._env
            self.node = Node(self.job.top, self.disk.path / "store", self.bucket.url, env)
            stack.callback(self.node.clear)
            self.node.configure(CONFIG)
            self.mount()
            self.job.begin()
            self.checks = Checks(self)
            self.checks.sync()
            write(self.directory / "source", Model().train())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self.node.kill()
        self.job.stop()
        self._stack.close()

    def pick(self, weights):
        return self.chance.choices(list(weights), list(weights.values()))[0]

    def mount(self, *flags):
        flags += ("--remote", f"s3://{self.bucket.name}/{self.replica}")
        done = self.node.mount(*MODES[self.chance.choice(list(MODES))], *flags, code=None)
        self.trail.append(done.stderr)
        require(8, done.returncode == 0, f"mount failed: {done.stderr}")

    def round(self, fault=None, victims=None, ending=None, large=None):
        """`large` is the size of one more file for the job to save."""
        fault, ending, job = fault or self.pick(FAULTS), ending or self.pick(ENDINGS), self.job
        victims = victims or [self.pick(VICTIMS) for _ in range(self.chance.randint(2, 7))]
        if large is None and fault != "full disk" and self.chance.random() < LARGE_SHARE:
            large = self.chance.randrange(*LARGE_BYTES)
        self.trail.append(f"{time.strftime('%X')} {fault}; {victims}; {ending}; large {large}")
        self.counts[f"rounds with {fault}"] += 1
        self.counts["large files"] += bool(large)
        if ending == "primary":
            self.checks.sync()  # The last round's large file must be gone from the replica too.
            self.checks.await_replica()
            self.proxy.inject(503, 1 << 30, "PUT", self.replica, lambda _: self.chance.random() < 0.9)
        failures = self.bad_disk.failures
        job.start(large)
        self.inject(fault)
        for victim in victims:
            getattr(self, f"kill_{victim}")()
            if fault == "no fault" and self.chance.random() < 0.15:
                self.checks.sync()
        require(1, job.makes_calls(self.chance.randint(1, 30)), f"saves stopped, with {fault}")
        if ending == "none":
            job.stop()
        self.bad_disk.mend()
        failures = self.bad_disk.failures - failures
        self.counts.update({f"failed {call}s of the disk": count for call, count in failures.items()})
        if failures["fsync"] and ending == "none":  # The next mount sets aside the ordinary files in doubt.
            ending = "relay"
        if ending == "none" and fault == "outage":
            self.checks.refuse_to_sync()
        if ending != "none":
            self.crash(ending)
        self.counts["S3 faults"] += sum(request.fault is not None for request in self.proxy.requests)
        self.proxy.requests.clear()
        self.proxy.heal()
        if fault == "expired keys":
            self._renewal.join()
        if fault == "full disk":
            self.disk.empty()
            for run in job.runs:  # What the job has since deleted may have been dropped for room.
                run.fsynced = min(run.fsynced, run.durable)
        allowed = {errno.ENOSPC} if fault == "full disk" else set()
        allowed |= {errno.ENOTCONN, errno.ECONNABORTED} if ending != "none" else set()
        allowed |= {errno.EIO} if failures else set()
        if job.error and getattr(job.error, "errno", None) not in allowed:
            raise Broken(1, f"a save failed with {job.error!r}") from job.error
        self.counts["saves refused for room"] += getattr(job.error, "errno", None) == errno.ENOSPC
        self.recover(ending, unsynced_lost=bool(failures["fsync"]))
        self.checks.check_imports(self.directory / "source")
        self.checks.sync()
        self.checks.check_remote(synced=True)
        self.checks.check_cold()
        job.remove_large()
        shutil.rmtree(self.node.store / "set-aside", ignore_errors=True)
        require(8, "Traceback" not in self.node.log, "there is a traceback in the log")

    def inject(self, fault):
        if fault == "S3 errors":
            self.proxy.inject_at_random(0.2, self.chance.random(), (*PASSING_FAULTS, 504))
        elif fault == "timeout":  # The client gives up and tries again. The first request arrives late.
            gate = self.proxy.inject(Gate(), method="PUT", key=self.chance.choice(["packs", "meta", "snap"]))
            require(1, gate.reached.wait(60), "nothing is being published")
            seen = len(self.proxy.seen("PUT", "snap"))
            eventually(lambda: len(self.proxy.seen("PUT", "snap")) > seen, 90)
        elif fault == "outage":
            self.proxy.down = True
        elif fault == "bad disk":
            self.proxy.down = self.chance.random() < 0.5  # Only a save that waits for its upload is fsynced.
            for call, target, once in self.chance.sample(DISK_FAULTS, 3):
                self.job.makes_calls(self.chance.randint(1, 30))
                self.bad_disk.fail(call, target, once=once)
        elif fault == "expired keys":
            self.keys.expire()
            self._renewal = threading.Timer(self.chance.uniform(0, 4), self.keys.renew)
            self._renewal.start()
        elif fault == "full disk":
            self.job.makes_calls(self.chance.randint(1, 30))
            self.disk.fill(self.chance.randrange(1 << 20))
            if self.chance.random() < 0.5:  # Also take the room that the catalog has just given itself.
                self.job.makes_calls(self.chance.randint(1, 9))
                self.disk.fill(self.chance.randrange(1 << 18))

    def await_call(self):
        """Return at about the moment when one of the job's calls is being served."""
        require(1, self.job.makes_calls(self.chance.randint(1, 12)), "saves stopped")
        self.job.calling.clear()
        self.job.calling.wait(0.4 * self.job.running)
        time.sleep(self.chance.uniform(0, 0.002))

    def hold_request(self):
        """A gate for one of the next requests. Whoever is killed there, the request arrives later."""
        left = self.chance.randint(1, 9)

        def due(_request):
            nonlocal left
            return (left := left - 1) == 0

        return self.proxy.inject(Gate(), when=due)

    def kill(self, role, name=None):
        pid = eventually(lambda: self.node.pids().get(role))
        if role == "worker":
            self.await_call()
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
            self.kills[name or role] += 1
        eventually(lambda: self.node.pids().get(role) != pid)

    def kill_worker(self):
        self.kill("worker")

    def kill_mover(self):
        gate = self.hold_request()
        at_work = gate.reached.wait(4 if self.job.running and not self.proxy.down else 0.5)
        if self.chance.random() < 0.5:  # Between two requests instead.
            gate.opened.set()
            time.sleep(self.chance.uniform(0, 0.03))
        self.kill("mover")
        self.counts["movers killed while talking to S3"] += at_work
        threading.Timer(self.chance.uniform(0, 2), gate.opened.set).start()

    def kill_command(self, choices=COMMANDS):
        """Once it has opened the catalog: in a request, or after a moment. It may end first."""
        name, *flags = self.chance.choice(choices).split()
        imported = [self.directory / "source", f"imported{self.kills.total()}x"]
        flags += {"mount": [self.node.dir], "import": imported}.get(name, [])
        self.trail.append(f"{time.strftime('%X')} {name}")
        with fault_proxy(self.bucket) as own:
            own.down, left = self.proxy.down, self.chance.randint(1, 14)
            gate = own.inject(Gate(), when=lambda _: len(own.requests) >= left)
            command = [CKPTFS, name, "--store", self.node.store, *flags]
            env = os.environ | self.node.env | own.env
            talks = name in ("gc", "verify", "import", "mount", "sync")
            with subprocess.Popen(
                command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
            ) as process:
                eventually(lambda: process.poll() is not None or _has_catalog(process.pid), 60)
                wait = (
                    5 if talks and not own.down and self.chance.random() < 0.8 else self.chance.random() / 12
                )
                deadline = time.monotonic() + wait
                while process.poll() is None and time.monotonic() < deadline and not gate.reached.wait(0.002):
                    pass
                process.kill()
                said = process.stderr.read().decode()
            self.trail.append(said)
            require(8, "Internal error" not in said and "Traceback" not in said, f"{name} said: {said}")
            self.kills["command"] += process.returncode == -signal.SIGKILL
            if name == "mount":
                self.node.kill()
            gate.opened.set()
            time.sleep(0.02)

    def crash(self, ending):
        """Every ending but the relay's takes all three processes at once."""
        pids = self.node.pids()
        self.await_call()
        for role in ["daemon"] if ending == "relay" else sorted(pids, reverse=True):
            with suppress(ProcessLookupError):
                os.kill(pids[role], signal.SIGKILL if ending == "relay" else signal.SIGSTOP)
        if ending != "relay":
            self.node.kill()
        self.kills[ending] += 1
        self.job.stop()
        if ending == "power":
            self.node.clear()
            self.disk.lose_power(self.chance)
            self.disk.empty()
            with Store(self.node.store) as store:
                store.catalog.set(BOOT, "an earlier boot")

    def recover(self, ending, *, unsynced_lost):
        job = self.job
        if ending != "none" or self.chance.random() < 0.5:
            self.checks.check_remote()
        if ending == "node":
            self.node.destroy()
            self.node.configure(CONFIG)
            self.mount("--takeover")
        elif ending in ("catalog", "primary"):
            with self.checks.no_hot_file_lost():
                (self.damage_catalog if ending == "catalog" else self.promote_replica)()
                self.node("ls", "--remote", self.node.remote)
                self.mount("--takeover")
                if ending == "catalog":
                    self.counts["deleted files listed again"] += job.delete_notes_again()
        elif ending != "none":
            if self.chance.random() < 0.5:
                self.kill_command(UNMOUNTED)
            self.mount()
        elif job.error:
            self.trail.append(self.node("heal", "--settle-time", "0").stdout)
        try:
            self.checks.check_resume("power" if unsynced_lost and ending == "relay" else ending)
        except OSError as error:
            raise Broken(5, f"a job cannot load what it finds: {error}") from error

    def damage_catalog(self):
        (self.node.store / "catalog.db-wal").unlink(missing_ok=True)
        if self.chance.random() < 0.5:
            (self.node.store / "catalog.db").write_bytes(b"")

    def promote_replica(self):
        """Empty the primary, and have a new store promote the replica. The next mount fills a new one."""
        bucket = self.bucket
        for key in bucket.objects():
            bucket.delete(key)
        bucket.prefix, self.replica = self.replica, next(self._replicas)
        bucket.url = self.node.remote = f"s3://{bucket.name}/{bucket.prefix}"
        self.trail.append(ckptfs("heal", "--remote", bucket.url, "--takeover", env=self.keys.env).stdout)
        self.checks.fall_back_to_replica()


def _has_catalog(pid):
    with suppress(OSError):
        return any(os.readlink(fd).endswith("catalog.db") for fd in Path(f"/proc/{pid}/fd").iterdir())
    return False
