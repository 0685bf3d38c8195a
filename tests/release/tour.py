"""One volume's life, through every command, and what each shows of itself on the way."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections import defaultdict
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
from prometheus_client.parser import text_string_to_metric_families
from release.command_line import link, run_after
from safetensors.numpy import save as safetensors
from support.mounts import CKPTFS, ckptfs, eventually
from support.s3 import free_port

import ckptfs_api

HOOK = """
import json, os, sys
with open(sys.argv[1], "a") as file:
    print(json.dumps({k: v for k, v in os.environ.items() if k.startswith("CKPTFS_EVENT")}), file=file)
"""
EVENTS = {"durable", "damaged", "objective_missed"}
PLANS = (
    "--gpus 256 --gpu-price 3.50 --mtbf 8h --restart 10min --parameters 70B --bytes-per-parameter 12 "
    "--disk-speed 20GB/s --bandwidth 2GB/s --ratio 0.7 --outage 4h --storage-price 0.02 --copies 2 "
    "--duration 30d --standby-gpus 8 --standby-price 2 --warm-price 1 --steps-per-save 100 --keep-every 1000 "
    "--keep-last 3 --keep-within 24h --keep-hourly 2 --keep-daily 7 --keep-weekly 4 --keep-monthly 2 "
    "--keep-best 1 --metric eval_loss --mode min --max-size 90TB --weights-only-after 7d",
    "--size 1TB --interval 30min --save-time 1min --restore-time 5min",
)
_BY_NAME = ("inputs", "figures")


def keys_of(value, above=""):
    """Every key at any depth, as in `runs[].step`. Under a map by name, the keys of any value follow `*`."""
    if isinstance(value, list):
        for each in value:
            yield from keys_of(each, f"{above}[]")
    elif isinstance(value, dict) and above != "missing":  # Its keys are whichever figures lack an input.
        for key, each in value.items():
            yield (path := f"{above}.{key}".lstrip("."))
            yield from keys_of(each, f"{above}.*" if above in _BY_NAME else path)


def save(run, step, length=None):
    """A checkpoint of the Trainer. With `length`, its weights are cut short."""
    (directory := run / f"checkpoint-{step}").mkdir(parents=True)
    weights = np.random.default_rng(step).normal(size=20_000).astype("f4")
    (directory / "model.safetensors").write_bytes(safetensors({"w": weights})[:length])
    state = {"global_step": step, "log_history": [{"step": step, "eval_loss": 1 / step}]}
    (directory / "trainer_state.json").write_text(json.dumps(state))


class Tour:
    def __init__(self, node, top):
        self.node, self.top, self.port = node, top, free_port()
        self.replica, self.events, self.textfile = top / "replica", top / "events", top / "ckptfs.prom"
        self.seen = defaultdict(set)
        """By the name of the list."""

    def take(self):
        self.start()
        self.look()
        self.call_the_api()
        self.misuse()
        self.run_jobs()
        self.go_wrong()
        self.listen()
        self.lose_the_lease()
        self.use_the_environment()
        self.lose_data()
        return self.seen

    def do(self, situation, command, *arguments, store=True, **options):
        where = ("--store", self.node.store) if store else ()
        done = ckptfs(command, *where, *arguments, code=None, **options)
        self.seen["exit-codes"].add((f"exit {done.returncode}", f"{command}, {situation}"))
        if "--json" in arguments and done.stdout:
            self.seen["json"] |= {(f"{command} --json", key) for key in keys_of(json.loads(done.stdout))}
        return done

    def well(self, command, *arguments, **options):
        done = self.do("when all is well", command, *arguments, **options)
        assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
        return done

    def ask(self, method, path, when=""):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request(method, path)
            answer = connection.getresponse()
            kind = answer.headers.get_content_type()
            self.seen["monitoring"].add(("HTTP", f"{method} {path} answers {answer.status}, {kind}{when}"))
            return answer.status, answer.read().decode()

    def note_metrics(self, outlet, text):
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                fixed = ("cause", "state", "objective")
                labels = (f"{k}={v}" if k in fixed else k for k, v in sorted(sample.labels.items()))
                self.seen["monitoring"].add((outlet, f"{family.type} {sample.name}{{{', '.join(labels)}}}"))

    def start(self):
        hook = [sys.executable, "-I", "-S", "-c", HOOK, str(self.events)]
        self.node.configure(
            f"hook = {json.dumps(hook)}\nmetrics_address = {self.port}\nmetrics_file = '{self.textfile}'\n"
            "tier = 'gold'\nhot_size = '10GB'\nlog_format = 'json'\nsha256 = true\n"
            "monitor_interval = 0.1\nsettle_time = 0\nlease_time = 3\n"
        )
        self.well("mount", self.node.dir, "--remote", self.node.remote, "--remote", self.replica)
        for step in (100, 200, 300):
            save(self.node / "run", step)
            self.well("sync")

    def look(self):
        for step in (1, 2):
            save(self.top / "old", step)
        self.well("import", "--json", self.top / "old")
        self.well("restore", "--json", "run/checkpoint-100", self.top / "restored")
        self.well("drill", "--json", "run", "--scratch", self.top, "--", "test", "-d", "{}")
        self.well("status", "--json", "--check")
        self.well("ls", "--json")
        self.well("latest", "--json", "run")
        self.well("show", "--json", "run/checkpoint-100")
        self.well("verify", "--read-data", "--json")
        self.well("report", "--json", "--rpo", "0.001s", "--output", self.top / "report.html")
        self.well("doctor", "--json")
        self.well("plan", "--json", "run", "--gpus", 8)
        for flags in PLANS:
            self.well("plan", "--json", "--no-history", *flags.split())
        self.well("pin", "run/checkpoint-100")
        self.well("unpin", "run/checkpoint-100")
        self.well("prune", "--json", "run", "--keep-last", 2)
        self.well("gc", "--json")
        self.well("undelete", "run/checkpoint-100")
        self.well("evict", "run")
        self.well("prefetch", "run")
        self.well("completion", "bash", store=False)

    def call_the_api(self):
        volume = ckptfs_api.open_volume(self.node.dir)
        last = volume.latest("run")
        results = {f"Checkpoint.{name}": getattr(last, name) for name in dir(last) if name[0] != "_"}
        results |= {
            "open_volume()": volume,
            "Volume.latest()": last,
            "Volume.latest() of an empty run": volume.latest("empty"),
            "Volume.checkpoints()": volume.checkpoints(),
            "Volume.heal()": volume.heal(),
            "Volume.sync()": volume.sync(timeout=100),
            "Volume.restore()": volume.restore(last, self.top / "best"),
        }
        self.seen["python-results"] |= {
            ("a real call", f"{k} is {type(v).__name__}") for k, v in results.items()
        }
        self.note_error("a path outside the volume", lambda: volume.pin("../elsewhere"))
        self.note_error("another writer", lambda: ckptfs_api.open_volume(remote=self.node.remote).pin(last))

    def note_error(self, situation, call):
        try:
            call()
        except ckptfs_api.CkptfsError as error:
            names = (kind.__name__ for kind in type(error).__mro__ if kind.__name__ in ckptfs_api.__all__)
            self.seen["python-results"] |= {("a real call", f"{situation} raises {name}") for name in names}

    def misuse(self):
        self.do("with an unknown flag", "ls", "--nonsense")
        self.do("with a setting that cannot be read", "ls", "--hot-size", "large")
        self.do("of a path that is not there", "restore", "nowhere", self.top / "nowhere")
        self.do("into a directory that has files", "restore", "run", self.top / "old")
        self.do("with no policy", "prune")
        rule = ("--keep-best", 1, "--metric", "x", "--mode", "min")
        self.do("by a metric that nobody has", "prune", "--json", *rule)
        self.do("on a live mount", "mount", self.node.dir)
        self.do("beside another writer", "gc", "--remote", self.node.remote, store=False)
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            url = f"postgresql://ckptfs@127.0.0.1:{closed.getsockname()[1]}/run7"
            where = ("--store", self.top / "unused", "--catalog", url)
            self.do("when the catalog does not answer", "ls", *where, store=False)
            self.do("when a check fails", "doctor", "--json", *where, store=False)

    def run_jobs(self):
        self.well("run", self.node.dir, "--", "true")
        self.do("when the job exits 7", "run", self.node.dir, "--", "sh", "-c", "exit 7")
        self.do("when signal 9 kills the job", "run", self.node.dir, "--", "sh", "-c", "kill -9 $$")
        self.do("when the job is not found", "run", self.node.dir, "--", self.top / "no such program")
        self.do("when the job cannot be run", "run", self.node.dir, "--", self.top / "report.html")

    def go_wrong(self):
        self.do("when the load fails", "drill", "--json", "run", "--scratch", self.top, "--", "false")
        self.do("--check, with a missed RTO", "status", "--json", "--check")
        self.do("with a missed RTO", "status")
        mover = self.node.pause("mover")
        save(self.node / "run", 400, length=999)
        self.do("when its time runs out", "sync", "--timeout", "0.1s")
        self.note_error(
            "a wait that runs out", lambda: ckptfs_api.open_volume(self.node.dir).sync(timeout=0.1)
        )
        os.kill(mover, signal.SIGCONT)
        self.well("sync")
        self.do("when it sets a checkpoint aside", "heal")
        self.do("with a missed RTO", "status", "--json")
        (self.node / "empty").mkdir()
        self.do("of a run with no checkpoint", "latest", "empty")

    def listen(self):
        def events():
            lines = self.events.read_text().split("\n")[:-1] if self.events.exists() else []
            return [json.loads(line) for line in lines]

        eventually(lambda: {each.get("CKPTFS_EVENT") for each in events()} >= EVENTS)
        for each in events():
            subject = f"the hook, when CKPTFS_EVENT is {each['CKPTFS_EVENT']}"
            self.seen["monitoring"] |= {(subject, f"{name} is set") for name in each}
            self.seen["monitoring"] |= {(subject, f"{name} is not empty") for name in each if each[name]}
        for entry in map(json.loads, self.node.log.split("\n")[:-1]):
            subject = f"the JSON log, when event is {entry.get('event')}"
            self.seen["monitoring"] |= {(subject, key) for key in keys_of(entry) if "event" in entry}
        for path in ("/metrics", "/healthz", "/readyz", "/nonsense"):
            self.ask("HEAD", path)
            self.ask("GET", path)
        self.note_metrics("GET /metrics", self.ask("GET", "/metrics")[1])
        self.note_metrics("metrics_file", self.textfile.read_text())
        self.note_metrics("status --prometheus", self.well("status", "--prometheus").stdout)

    def lose_the_lease(self):
        self.well("sync")
        self.do("with --takeover", "gc", "--remote", self.node.remote, "--takeover", store=False)
        eventually(lambda: self.node.json("status")["fenced"])
        for path in ("/healthz", "/readyz"):
            self.ask("GET", path, ", on a fenced mount")
        self.do("on a fenced mount", "sync")
        self.do("of a fenced mount", "umount", self.node.dir)

    def use_the_environment(self):
        def works(name, effect, holds):
            self.seen["variables"] |= {(name, effect)} if holds else set()

        top, remote, directory = self.top, self.node.remote, self.node.dir
        done = ckptfs("status", "--json", env={"CKPTFS_STORE": str(self.node.store)}, code=None)
        works("CKPTFS_STORE", "names the store", str(self.node.store) in done.stdout)
        done = ckptfs("status", "--json", env={"CKPTFS_REMOTE": f"{remote},{self.replica}"}, code=None)
        works("CKPTFS_REMOTE", "names remotes, with commas between", f'"{self.replica}"' in done.stdout)
        ckptfs("verify", "--remote", remote, "--read-data", "5%", env={"XDG_STATE_HOME": str(top / "state")})
        works("XDG_STATE_HOME", "holds verify's place, in ckptfs/", any(top.glob("state/ckptfs/*")))
        (top / "tmp").mkdir()
        env = {"TMPDIR": str(top / "tmp")}
        done = ckptfs("drill", "--remote", remote, "--json", "--", "echo", "{}", env=env)
        works("TMPDIR", "is the drill's scratch space", env["TMPDIR"] in done.stdout)
        env = {"_CKPTFS_COMPLETE": "bash_complete", "COMP_WORDS": "ckptfs res", "COMP_CWORD": "1"}
        works("_CKPTFS_COMPLETE", "asks for completions", "restore" in ckptfs(env=env, code=None).stdout)
        fault = "click.Group.invoke = lambda *_: 1 / 0"
        for value in ("", "1"):
            done = run_after(fault, CKPTFS, "ls", env=os.environ | {"CKPTFS_TRACEBACK": value})
            works(
                "CKPTFS_TRACEBACK",
                "shows an internal error's traceback if set" if value else "shows none if empty",
                bool(value) == ("Traceback" in done.stderr),
            )
            self.seen["exit-codes"].add((f"exit {done.returncode}", "ls, after an internal error"))
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.bind("")  # The kernel picks an abstract name.
            manager.settimeout(30)
            env = {
                "NOTIFY_SOCKET": f"@{manager.getsockname()[1:].decode()}",
                "XDG_DATA_HOME": str(top / "data"),
            }
            command = [CKPTFS, "mount", directory, "--remote", remote, "--foreground"]
            with subprocess.Popen(command, env=os.environ | env) as mount:
                try:
                    works("NOTIFY_SOCKET", "is sent READY=1", b"READY=1" in manager.recv(999))
                    self.well("umount", directory, store=False)
                    self.seen["exit-codes"].add((f"exit {mount.wait(60)}", "mount, --foreground, at its end"))
                finally:
                    mount.kill()
        works("XDG_DATA_HOME", "holds default stores, in ckptfs/", any(top.glob("data/ckptfs/*/hot")))
        for helper, *arguments in (
            ("mount.fuse.ckptfs", self.node.store, directory, "-o", f"remote={remote},nofail"),
            ("umount.fuse.ckptfs", directory),
        ):
            code = subprocess.run([link(helper, top), *arguments], timeout=120).returncode
            self.seen["exit-codes"].add((f"exit {code}", f"{helper}, when all is well"))

    def lose_data(self):
        remote = self.node.remote
        shutil.rmtree(self.replica)
        both = ("--remote", remote, "--remote", self.replica)
        self.do("when a replica is away", "verify", "--json", *both, store=False)
        self.do("when the remote is away", "ls", "--remote", self.replica, store=False)
        self.note_error("a remote that is away", lambda: ckptfs_api.open_volume(remote=self.replica))
        ckptfs("prune", "--remote", remote, "old", "--keep-last", 1)
        for pack in (remote / "packs").iterdir():
            pack.write_bytes(bytes(pack.stat().st_size))
        self.do("with damage", "verify", "--read-data", "--json", "--remote", remote, store=False)
        self.do("with damage", "restore", "--remote", remote, "run", self.top / "lost", store=False)
        self.do("with damage", "drill", "--json", "--remote", remote, "--scratch", self.top, store=False)
        self.note_error(
            "damage", lambda: ckptfs_api.open_volume(remote=remote).restore("run", self.top / "x")
        )
        thorough = ("--grace", 0, "--max-unused", 0)
        self.do("with damage", "gc", "--json", "--remote", remote, *thorough, store=False)
