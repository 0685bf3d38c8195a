"""A job of one rank a node, under kills, long pauses and restarts of PostgreSQL, with gc running all along.

Each round saves, with one fault at a random point. Then both the mounts and the remote alone must give a
resuming job one whole save, no older than the last that a sync called durable. Meanwhile a node that is
spared saves a run of its own, which is published while the first waits, and of which the same must hold.

With `--catalog auto` the database is on one of the nodes, and a fourth kind of fault takes it with that node.
"""

import argparse
import hashlib
import os
import random
import shutil
import signal
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

from support.cluster import Cluster
from support.mounts import eventually
from support.postgres import postgres_server
from support.runs import files_of, weights
from support.s3 import forget_own_settings, s3_server

from ckptfs.catalog.db import retrying
from ckptfs.catalog.locks import Lock
from ckptfs.errors import CkptfsError
from ckptfs_lifecycle.checkpoints import ranking
from ckptfs_lifecycle.heal import healer
from ckptfs_lifecycle.session import stores
from ckptfs_lifecycle.transfer.restorer import restore

FAULTS = ("kill", "stop", "postgres")
SETTINGS = {"settle_time": "0s", "maintenance_interval": "1s", "grace": "0s", "max_unused": "0%"}
WAITS = {
    "node": "SELECT id, name, state, mounted, joined, extract(epoch FROM now()) - seen_at FROM nodes",
    "fact": "SELECT * FROM facts WHERE key ~ '^(sync_|error|noting|progress)'",
    "unstored": "SELECT id, node, size, damaged FROM versions WHERE stored = 0",
    "open": "SELECT id, worker, closed_at, closing_size FROM inodes WHERE work IS NOT NULL",
    "lock": "SELECT application_name, objid, mode, granted, state, now() - state_change, left(query, 80) "
    "FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE locktype = 'advisory'",
}
"""All that a sync may be waiting for."""


def quiet(_):
    pass


class Faults:
    kinds = FAULTS

    def __init__(self, top, postgres, bucket, seed, *, nodes=3, lease=5):
        self.top, self.postgres, self.remote = Path(top), postgres, bucket.url
        catalog = postgres.catalog() if postgres else "auto"
        self.cluster = Cluster(top, catalog, bucket.url, bucket.env, lease_time=lease, **SETTINGS)
        self.chance, self.counts, self.size = random.Random(seed), Counter(), nodes
        self.parts = {*(f"optim-{rank}.safetensors" for rank in range(nodes)), "DONE"}
        self.origin, self.attempt, self.durable, self.step = {}, 0, 0, 0
        self.other_step = self.other_durable = 0

    def __enter__(self):
        self.nodes = self.cluster.mount(self.size)
        self.save()
        self.nodes[0].quick_sync()
        self.durable = self.attempt
        return self

    def __exit__(self, *problem):
        self.counts["saves of the other run"] = self.other_step
        self.counts["gcs"] = sum(node.log.count("gc deleted") for node in self.cluster.nodes)
        self.cluster.__exit__(*problem)

    def save(self, event=lambda: None, barrier=None):
        """Save a new step and overwrite `last`, as every rank of a job does. Raises if any rank fails."""
        self.attempt += 1
        attempt, step, deletes_first = self.attempt, self.step + 1, self.attempt % 5 == 0
        barrier = barrier or threading.Barrier(self.size)
        ranks = self.nodes[attempt % self.size :] + self.nodes[: attempt % self.size]
        # A rank stays on the mount that it began on. By name, it could write under a dead one's mount point.
        tops = [os.open(node.dir, os.O_PATH) for node in ranks]

        def write(path, data):
            self.origin[hashlib.sha256(data).digest()] = attempt
            with path.open("wb", buffering=0) as file:
                for half in (data[: len(data) // 2], data[len(data) // 2 :]):
                    event()
                    file.write(half)
            event()

        def rotate(run):
            for old in (path for path in run.glob("step_*") if path.name != f"step_{step}"):
                shutil.rmtree(old)
            event()

        def work(rank):
            run = Path(f"/proc/self/fd/{tops[rank]}/run")
            try:
                if rank == 0 and deletes_first:
                    rotate(run)
                for directory in (run / f"step_{step}", run / "last"):
                    barrier.wait()
                    directory.mkdir(parents=True, exist_ok=True)
                    write(directory / f"optim-{rank}.safetensors", weights((attempt, rank), count=50_000))
                    barrier.wait()
                    if rank == 0:
                        write(directory / "DONE", b"attempt %d" % attempt)
                if rank == 0:
                    write(run / "latest", b"step_%d" % step)
                    rotate(run)
            except BaseException:
                barrier.abort()
                raise
            finally:
                os.close(tops[rank])

        with ThreadPoolExecutor(self.size) as pool:
            list(pool.map(work, range(self.size)))
        self.step = step

    def save_other(self, node, over):
        """Save and rotate another run on one node, until the round's fault is over."""
        top = os.open(node.dir, os.O_PATH)
        run = Path(f"/proc/self/fd/{top}/other/saves")
        with suppress(OSError, CkptfsError):
            while not over.wait(0.7):
                for path in run.glob("step_*"):
                    known = retrying(
                        partial(node.opened.catalog.generations.at, b"other/saves/" + path.name.encode())
                    )
                    if any(
                        g.whole and g.visible and ranking.is_durable(node.opened.catalog, g) for g in known
                    ):
                        self.other_durable = max(self.other_durable, int(path.name[5:]))
                self.other_step = step = self.other_step + 1
                (run / f"step_{step}").mkdir(parents=True)
                (run / f"step_{step}/optim.safetensors").write_bytes(weights(("other", step)))
                (run / "latest").write_text(f"step_{step}")
                for path in (path for path in run.glob("step_*") if int(path.name[5:]) < step - 2):
                    shutil.rmtree(path)
        os.close(top)

    def round(self, fault=None):
        chance, self.said = self.chance, []
        fault, victim = fault or chance.choice(self.kinds), chance.choice(self.nodes)
        witness = chance.choice([node for node in self.nodes if node is not victim])
        moment, delay = chance.randrange(6 * self.size + 16), chance.choice([0, 0, 0.01, 0.1, 0.4])
        options = chance.random(), chance.random(), chance.random()
        due, events, barrier = threading.Event(), iter(range(1 << 30)), threading.Barrier(self.size)

        def job():
            try:
                if options[0] < 0.3:  # An earlier save is then still on its way up.
                    self.save()
                self.save(lambda: next(events) == moment and (due.set(), time.sleep(0.01)), barrier)
            finally:
                due.set()
            witness.quick_sync()
            self.durable = self.attempt

        with ThreadPoolExecutor() as pool:
            running, other = (
                pool.submit(job),
                pool.submit(self.save_other, witness, over := threading.Event()),
            )
            due.wait()
            time.sleep(delay)
            try:
                getattr(self, f"_{fault}")(victim, witness, *options[1:])
            finally:
                over.set()
            other.result(300)
            error = running.exception(300)
        if error and not isinstance(error, OSError | CkptfsError | threading.BrokenBarrierError):
            raise error
        unplanned = self._replace_the_dead()
        assert not error or fault != "postgres" or unplanned, (
            f"a restart of PostgreSQL broke a save: {error!r}"
        )
        self.counts.update({fault: 1, "saves cut short" if error else "saves synced": 1})
        self.check_mounts()
        self.check_remote()

    def _kill(self, victim, witness, lose_disk, wait):
        victim.kill()
        if lose_disk < 0.5 or wait < 0.4:
            witness.await_burial(victim)
            self.check_remote(witness)
        self._restart(victim, new_disk=lose_disk < 0.5)

    def _stop(self, victim, witness, only_mover, linger):
        with victim.stopped(*(["mover"] if only_mover < 0.3 else [])):
            witness.await_burial(victim)
            time.sleep(2 * linger)  # The others publish and collect meanwhile.
        time.sleep(0.5)  # Whatever it was in the middle of goes on.
        with suppress(OSError):
            (victim / "zombie").write_bytes(b"x")
            raise AssertionError("a buried node could still write")
        self._restart(victim, new_disk=False)

    def _postgres(self, victim, witness, crash, pause):
        self.postgres.restart(crash=crash < 0.5, pause=7 * pause**3)

    def _restart(self, node, *, new_disk):
        node.clear()
        if new_disk:
            self.nodes[self.nodes.index(node)] = node = self.cluster.new()
        node.mount()

    def _replace_the_dead(self):
        dead = [node for node in self.nodes if node.state_of(node) == "dead"]
        for node in dead:
            self.counts["unplanned burials"] += 1
            self._restart(node, new_disk=False)
        return dead

    def describe(self):
        lines = [f"{path}:\n{text[-1500:]}" for node in self.nodes for path, text in node.logs().items()]
        with suppress(CkptfsError), (catalog := self.nodes[0].opened.catalog).read() as tx:
            lines += [
                f"{g.id} {g.path} {g.state} {g.versions()} {g.evidence.reason}"
                for g in catalog.generations.under()
            ]
            lines += [f"{what}: {row}" for what, query in WAITS.items() for row in tx.rows(query)]
        return "\n".join(lines + self.said)

    def check_mounts(self):
        healer.heal(self.nodes[0].opened, self.said.append)
        self.step = self._check(self.chance.choice(self.nodes) / "run", self.durable, resuming=True)

    def check_remote(self, node=None):
        def attempt():
            with catalog.lock(Lock.GC):
                self._check_copy(durable)

        durable = self.durable  # A sync may return after the snapshot has been read.
        catalog = (node or self.nodes[0]).opened.catalog
        retrying(attempt)

    def _check_copy(self, durable):
        copy, other_durable = self.top / "copy", self.other_durable
        with stores.reading(None, {"remote": [self.remote]}, quiet) as store:
            for resuming in (False, True):
                shutil.rmtree(copy, ignore_errors=True)
                if resuming:
                    healer.heal(store, quiet)
                restore(store, b"run", copy, quiet)
                self._check(copy, durable, resuming=resuming)
            if other_durable:
                shutil.rmtree(copy)
                restore(store, b"other/saves", copy, quiet)
                step = max(int(path.parent.name[5:]) for path in copy.glob("step_*/*"))
                assert step >= other_durable, f"the other run is at {step}, and {other_durable} was durable"
                assert (copy / f"step_{step}/optim.safetensors").read_bytes() == weights(("other", step))
                assert (copy / (copy / "latest").read_text() / "optim.safetensors").exists()

    def _check(self, run, durable, *, resuming):
        """No directory mixes saves; and what a job would resume from is whole. Return that step."""
        files = files_of(run)
        saves = {name: self.origin.get(hashlib.sha256(data).digest()) for name, data in files.items()}
        shown = {}
        for name, attempt in saves.items():
            directory, _, part = name.rpartition("/")
            shown.setdefault(directory, {})[part] = attempt
        for directory in shown.keys() - {""}:
            assert len(set(shown[directory].values()) - {None}) <= 1, f"{directory} is mixed: {saves}"
        if not resuming:
            return None
        step = max(int(path.name[5:]) for path in run.glob("step_*"))
        for directory in {f"step_{step}", "last", files["latest"].decode()}:
            parts, marker = shown.get(directory, {}), files.get(f"{directory}/DONE")
            attempt = parts.get("optim-0.safetensors")
            if attempt and marker is not None and (b"attempt %d" % attempt).startswith(marker):
                parts["DONE"] = attempt  # A marker that was left open counts, however little it holds.
            assert parts.keys() == self.parts and None not in parts.values(), f"{directory} is torn: {saves}"
            assert min(parts.values()) >= durable, f"{directory} is older than {durable}: {saves}"
        return step


class AutoFaults(Faults):
    """The same under `--catalog auto`."""

    kinds = (*FAULTS, "host")

    def __init__(self, top, bucket, seed, **options):
        super().__init__(top, None, bucket, seed, **options)
        self._ended = None

    def _server(self):
        (host,) = eventually(lambda: [node for node in self.nodes if node.postgres_pids()], 60)
        return host

    def _kill(self, victim, witness, lose_disk, wait):
        if victim is not self._server():
            return super()._kill(victim, witness, lose_disk, wait)
        self.counts["hosts back while the others waited"] += 1
        return self._restart(victim, new_disk=False)

    def _postgres(self, victim, witness, how, whom):
        """End the server as a crash, the OOM killer or a scheduler would."""
        host = self._server()
        if whom < 0.3:
            return host.signal(signal.SIGKILL, "host")
        number = (signal.SIGKILL, signal.SIGQUIT, signal.SIGINT, signal.SIGTERM)[int(4 * how)]
        for pid in host.postgres_pids()[: None if number == signal.SIGTERM and whom < 0.7 else 1]:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        return None

    def _host(self, victim, witness, lose_disk, linger):
        """Kill the node with the database. The job ends too, and all its nodes start again afterwards."""
        host = self._server()
        host.kill()
        time.sleep(2 * linger**2)
        for node in self.nodes:
            node.kill()
        self._ended = host if lose_disk < 0.7 else True

    def _replace_the_dead(self):
        if not (ended := self._ended):
            return super()._replace_the_dead()
        self._ended = None
        for node in self.nodes:
            node.clear()
        eventually(lambda: not self.cluster.servers())
        self._check_copy(self.durable)
        self.counts["jobs restarted" if ended is True else "databases lost"] += 1
        for index, node in enumerate(self.nodes):
            if node is ended or (ended is not True and self.chance.random() < 0.3):
                self.nodes[index] = self.cluster.new()
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda node: node.mount("--must-exist"), self.nodes))
        assert len(self.cluster.servers()) == 1
        return []


def main():
    parser = argparse.ArgumentParser(prog="scripts/cluster-faults", description=__doc__)
    for name, default in {"rounds": 100, "seed": 1, "nodes": 3, "lease": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--catalog", choices=("server", "auto"), default="server")
    given, started = parser.parse_args(), time.monotonic()
    forget_own_settings()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(prefix="ckptfs-cluster-") as scratch,
        postgres_server() if given.catalog == "server" else nullcontext() as postgres,
        s3_server(Path(scratch, "s3")) as server,
        server.bucket() as bucket,
    ):
        os.environ.update(bucket.env)
        kind = partial(Faults, scratch, postgres) if postgres else partial(AutoFaults, scratch)
        with kind(bucket, given.seed, nodes=given.nodes, lease=given.lease) as faults:
            for number in range(1, given.rounds + 1):
                try:
                    faults.round()
                except BaseException:
                    print(f"{faults.describe()}\nRound {number} of seed {given.seed} failed.")
                    raise
                print(f"{number} rounds in {time.monotonic() - started:.0f} s", flush=True)
    print(", ".join(f"{name} {count}" for name, count in sorted(faults.counts.items())))
    print("No durable checkpoint was lost, and none was mixed.")


if __name__ == "__main__":
    main()
