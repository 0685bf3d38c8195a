"""A seeded stress of a real mount on S3, with a grace time of zero.

Each round does a few random things, perhaps beside a gc, over a faulty link or with a kill, and ends
with a sync and a gc. Then a new store must restore every kept checkpoint from the bucket alone. The seed
fixes the actions; how the processes interleave is up to the machine.
"""

import argparse
import itertools
import os
import random
import re
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from support.mounts import CKPTFS, Node
from support.proxy import Gate, fault_proxy
from support.s3 import forget_own_settings, s3_server
from support.stress_models import Model, write

from ckptfs.catalog.locks import Lock
from ckptfs.config.retention import Policy
from ckptfs.errors import CkptfsError
from ckptfs.remote import RemoteSpec
from ckptfs_lifecycle.heal import healer
from ckptfs_lifecycle.retention import pins, pruner
from ckptfs_lifecycle.retention.gc.collector import collect
from ckptfs_lifecycle.session import stores
from ckptfs_lifecycle.session.writer import Writer
from ckptfs_lifecycle.transfer.restorer import restore

ACTIONS = {"save": 34, "duplicate": 12, "prune": 24, "rename": 6, "delete": 6, "pin": 4, "evict": 8}
TROUBLES = {"none": 35, "gc beside": 30, "faults": 20, "kill gc": 5, "kill mover": 3, "kill mount": 3}


class Lost(AssertionError):
    pass


def step_of(path):
    return int(path.rpartition("-")[2])


def quiet(_message):
    pass


class Stress:
    def __init__(self, directory, proxy, seed):
        self.directory, self.proxy, self.random = Path(directory), proxy, random.Random(seed)
        self.node = Node(self.directory / "mnt", self.directory / "store", proxy.url, proxy.env)
        self.models = [Model(seed, thaw=0.3), Model(seed + 1, rate=1e-2, thaw=0.5)]
        self.runs, self.numbers = ["run-a", "run-b"], itertools.count(1)
        self.kept, self.pinned, self.past = {}, {}, deque(maxlen=12)
        self.counts = Counter()

    def __enter__(self):
        self.node.configure('grace = 0\nmax_unused = 0\nmaintenance_interval = "3s"\n')
        try:
            self.mount()
            for run in self.runs:
                (self.node / run).mkdir()
        except BaseException:
            self.node.clear()
            raise
        return self

    def __exit__(self, *_):
        self.proxy.heal()
        self.store.__exit__()
        self.node.clear()

    def mount(self):
        self.node.mount()
        self.store = stores.open_store(self.node.store, {})
        self.writer = Writer(self.store, None)
        self.publisher = self.writer.publisher()

    def save(self, files=None):
        which, step = self.random.randrange(2), next(self.numbers)
        path, files = f"{self.runs[which]}/step-{step}", files or self.models[which].train()
        if self.random.random() < 0.3:
            write(self.node / f"{path}.tmp", files)
            os.rename(self.node / f"{path}.tmp", self.node / path)
        else:
            write(self.node / path, files)
        self.kept[path] = files
        self.past.append(files)

    def duplicate(self):
        """Often of a checkpoint that gc is just taking away."""
        self.save(self.random.choice(self.past) if self.past else None)

    def prune(self):
        count = self.random.randint(1, 3)
        done = pruner.prune(self.store, b"", [Policy(keep_last=count)])
        gone = {d.generation.path.decode() for d in done.decisions if d.action == "delete"}
        for run in self.runs:
            newest = sorted((path for path in self.kept if path.startswith(f"{run}/")), key=step_of)[-count:]
            if wrong := gone & {*newest, *self.pinned}:
                raise Lost(f"keep-last {count} deleted {wrong}")
        self.kept = {path: files for path, files in self.kept.items() if path not in gone}

    def rename(self):
        which = self.random.randrange(2)
        old, new = self.runs[which], f"run-{next(self.numbers)}x"
        for path in [path for path in self.pinned if path.startswith(f"{old}/")]:
            self.unpin(path)
        os.rename(self.node / old, self.node / new)
        self.runs[which] = new
        self.kept = {path.replace(f"{old}/", f"{new}/"): files for path, files in self.kept.items()}

    def delete(self):
        if self.kept:
            path = self.random.choice(sorted(self.kept))
            shutil.rmtree(self.node / path)
            del self.kept[path]

    def pin(self):
        if len(self.pinned) > 1:
            self.unpin(min(self.pinned, key=step_of))
        if self.kept:
            self.writer.sync(100)
            path = self.random.choice(sorted(self.kept))
            pins.pin(self.store, path.encode())
            self.pinned[path] = self.kept[path]

    def unpin(self, path):
        pins.unpin(self.store, path.encode())
        del self.pinned[path]

    def evict(self):
        versions = self.store.catalog.versions
        for hot in versions.hot_files():
            versions.evict(hot)
        self.store.collect_garbage()
        for path in sorted(self.kept, key=step_of)[:1]:
            self.compare(self.node.dir, {path: self.kept[path]})

    def gc(self):
        done = collect(self.store, self.publisher)
        assert not done.problems, done.problems
        self.counts["repacks"] += bool(done.rewritten_bytes)
        self.counts["objects deleted"] += done.deleted_objects

    def kill_gc(self):
        """Kill a gc in the middle of a request that writes. That request then arrives, late."""
        method, key = self.random.choice([("PUT", "packs"), ("PUT", "meta"), ("PUT", "snap"), ("DELETE", "")])
        self.writer.sync(100)
        gate = self.proxy.inject(Gate(), method=method, key=key)
        command = [CKPTFS, "gc", "--store", self.node.store]
        with subprocess.Popen(command, env=os.environ | self.proxy.env) as process:
            while process.poll() is None and not gate.reached.wait(0.01):
                pass
            self.counts["gcs killed"] += process.poll() is None
            process.kill()
        self.proxy.heal()

    def kill_mount(self, *, all_of_it):
        time.sleep(self.random.uniform(0.1, 0.4))  # The mover starts a cut after a quarter of a second.
        if all_of_it:
            self.store.__exit__()
            self.node.clear()
            self.mount()
        elif mover := self.node.pids().get("mover"):
            with suppress(ProcessLookupError):
                os.kill(mover, signal.SIGKILL)

    def round(self, trouble=None):
        drawn = self.random.choices(list(TROUBLES), list(TROUBLES.values()))[0]
        trouble, before = trouble or drawn, dict(self.kept)
        actions = self.random.choices(list(ACTIONS), list(ACTIONS.values()), k=self.random.randint(2, 4))
        self.counts.update([trouble, *actions])
        if trouble == "faults":
            self.proxy.inject_at_random(0.1, self.random.random())
        with ThreadPoolExecutor(1) as pool:
            beside = pool.submit(self.gc if trouble in ("gc beside", "faults") else lambda: None)
            for action in actions:
                getattr(self, action)()
            beside.result()
        if trouble == "kill gc":
            self.kill_gc()
        elif trouble.startswith("kill"):
            self.kill_mount(all_of_it=trouble == "kill mount")
        if trouble.startswith("kill"):
            self.verify({path: files for path, files in self.kept.items() if path in before}, exactly=False)
        self.writer.sync(100)
        self.gc()
        self.proxy.heal()
        self.proxy.requests.clear()
        self.verify(self.kept, exactly=True)

    def verify(self, wanted, *, exactly):
        """Restore on a new store. The mount's own gc waits, or it would move packs under this reader."""
        flags = {"remote": [RemoteSpec(self.proxy.url, endpoint=self.proxy.bucket.endpoint)]}
        copy = self.directory / "copy"
        hidden = {path: files for path, files in self.pinned.items() if exactly and path not in wanted}
        try:
            with self.store.lock(Lock.GC), stores.reading(None, flags, quiet) as store:
                for path in hidden:
                    healer.undelete(store, path.encode())
                restore(store, b"", copy, quiet)
        except CkptfsError as error:
            raise Lost(f"the bucket does not restore: {error}") from error
        found = {str(path.relative_to(copy)) for path in copy.glob("*/*")}
        if exactly and found != {*wanted, *hidden}:
            raise Lost(f"the bucket holds {sorted(found)}, not {sorted(wanted | hidden)}")
        self.compare(copy, wanted | hidden)
        self.counts["checkpoints restored"] += len(wanted | hidden)
        shutil.rmtree(copy)

    def compare(self, top, wanted):
        for path, files in wanted.items():
            if {file.name: file.read_bytes() for file in (top / path).glob("*")} != files:
                raise Lost(f"{top / path} is not what was saved")

    def finish(self):
        """Remove everything. Return how many bytes the bucket then holds, and how many packs."""
        for path in list(self.pinned):
            self.unpin(path)
        for run in self.runs:
            shutil.rmtree(self.node / run)
        self.writer.sync(100)
        self.gc()
        assert "Traceback" not in self.node.log, self.node.log
        self.counts["repacks"] += len(re.findall("rewrote [1-9]", self.node.log))  # by the mount's own gc
        objects = self.proxy.bucket.objects()
        return sum(objects.values()), sum(key.startswith("packs/") for key in objects)


def main():
    parser = argparse.ArgumentParser(prog="scripts/stress", description=__doc__)
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--encrypted", action="store_true", help="create the volume with a key")
    given, started = parser.parse_args(), time.monotonic()
    forget_own_settings()
    if given.encrypted:
        os.environ["CKPTFS_KEY"] = secrets.token_hex(32)
    with (
        tempfile.TemporaryDirectory(prefix="ckptfs-stress-") as scratch,
        s3_server(Path(scratch, "s3")) as server,
        server.bucket() as bucket,
        fault_proxy(bucket) as proxy,
    ):
        os.environ.update(proxy.env)
        with Stress(scratch, proxy, given.seed) as stress:
            for number in range(1, given.rounds + 1):
                try:
                    stress.round()
                except BaseException:
                    print(f"{stress.node.log[-3000:]}\nRound {number} of seed {given.seed} failed.")
                    raise
                if number % 25 == 0:
                    print(f"{number} rounds in {time.monotonic() - started:.0f} s", flush=True)
            size, packs = stress.finish()
    print(", ".join(f"{name} {count}" for name, count in sorted(stress.counts.items())))
    print(f"Nothing was lost. With everything removed, the bucket holds {size} bytes and {packs} packs.")
    raise SystemExit(packs > 0)


if __name__ == "__main__":
    main()
