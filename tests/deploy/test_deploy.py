"""What is in deploy/, run on real mounts. docs/reference/deployment.md says what these do not cover."""

import configparser
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support.mounts import CKPTFS, eventually

from ckptfs.errors import UsageError
from ckptfs.linux import mounttable
from ckptfs.text.units import parse_size
from ckptfs_api import open_volume
from ckptfs_cli.fstab import flags_from
from ckptfs_cli.main import cli

DEPLOY = Path(__file__).parents[2] / "deploy"
PATH = f"{Path(CKPTFS).parent}:{DEPLOY}:{os.environ['PATH']}"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for a namespace")


def restored(node, name, tmp_path):
    return open_volume(remote=node.remote).restore(name, tmp_path / "out").read_text()


def test_the_unit_is_ready_once_mounted_and_drains_when_stopped(new_node, tmp_path):
    node, unit = new_node(), configparser.ConfigParser(interpolation=None)
    unit.read(DEPLOY / "ckptfs.service")
    ours = {"/usr/local/bin/ckptfs": CKPTFS, "/mnt/ckpt": node.dir, "/nvme/ckptfs": node.store}
    command = [ours.get(word, word) for word in shlex.split(unit["Service"]["ExecStart"])]
    address = f"ckptfs-test-{os.getpid()}"
    env = {"NOTIFY_SOCKET": f"@{address}", "CKPTFS_REMOTE": str(node.remote), "CKPTFS_TERM_WAIT": "0.1"}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0{address}")
        manager.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        manager.settimeout(60)
        service = subprocess.Popen(command, env=os.environ | env)
        message, ((*_, sender),), *_ = manager.recvmsg(100, 100)
    # systemd listens only to the process that it started.
    assert message == b"READY=1" and int.from_bytes(sender[:4], sys.byteorder) == service.pid
    (node / "last").write_text("words")
    service.terminate()
    assert service.wait(60) == 0 and not mounttable.ckptfs_at(node.dir)
    assert restored(node, "last", tmp_path) == "words"


@as_root
def test_fstab_mounts_once_and_umount_syncs(new_node, tmp_path):
    node = new_node()
    node.dir.mkdir(parents=True)
    (sbin := tmp_path / "sbin").mkdir()
    for name in ("mount.fuse.ckptfs", "umount.fuse.ckptfs"):
        (sbin / name).symlink_to(CKPTFS)
    options = f"remote={node.remote},hot_size=1GB,allow_other,_netdev,nofail,x-systemd.mount-timeout=11min"
    (tmp_path / "fstab").write_text(f"{node.store} {node.dir} fuse.ckptfs {options} 0 0\n")
    script = """
        mount --bind sbin /sbin
        mount -t fuse.ckptfs "$1" "$2" -o "$3"
        mount -a -T fstab
        echo saved > "$2/file"
        umount "$2"
        mount -t fuse.ckptfs "$1" "$2" -o hot_sise=1GB || echo "exit $?"
    """
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-ec", script, "sh", node.store, node.dir, options],
        cwd=tmp_path,
        env=os.environ | {"PATH": PATH},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.stdout == "exit 2\n", done.stderr
    assert "Did you mean hot_size?" in done.stderr and not node.pids()
    assert restored(node, "file", tmp_path) == "saved\n"


def test_fstab_options():
    flags = flags_from(
        "rw,ro,remote=s3://a/b,remote=/nfs,must-exist,passthrough=no,nodev,x-systemd.automount"
    )
    assert flags == {
        "read_only": True,
        "remote": ["s3://a/b", "/nfs"],
        "must_exist": True,
        "passthrough": "no",
    }
    assert flags_from("config=/etc/a.toml,keep-last=3") == {
        "config": "/etc/a.toml",
        "retention": {"keep_last": "3"},
    }
    for refused in ("noexec", "foreground", "remote", "remote=", "hot_size"):
        with pytest.raises(UsageError):
            flags_from(refused)
    assert flags_from("uid=7", sloppy=True) == {}


# Like the frameworks, it resumes from the highest step and cannot fall back.
WORKER = """
import os, signal, sys, time, zipfile
run, rank = sys.argv[1], os.environ["RANK"]
if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
    newest = max(os.listdir(run))
    os.write(1, f"rank {rank} resumed from {zipfile.ZipFile(f'{run}/{newest}').read('step.npy')}\\n".encode())
elif rank == "0":
    os.mkdir(run)
    for step in "12":
        with zipfile.ZipFile(f"{run}/step_{step}.npz", "w") as archive:
            archive.writestr("step.npy", step)
            if step == "2":
                archive.fp.flush()
                os.kill(os.getpid(), signal.SIGKILL)
else:
    time.sleep(100)
"""


# torchrun listens on every interface, so it gets a network that has only loopback.
LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
os.execvp(sys.argv[1], sys.argv[1:])
"""


@as_root
def test_torchrun_heals_before_its_own_restart(new_node):
    node = new_node()
    torchrun = ["unshare", "--net", sys.executable, "-c", LOOPBACK_UP, "torchrun", "--local-addr=127.0.0.1"]
    torchrun += ["--standalone", "--nproc-per-node=2", "--max-restarts=1", "--no-python"]
    job = [*torchrun, "ckptfs-heal-exec", node.dir, sys.executable, "-c", WORKER, node / "run"]
    node.env = {"PATH": PATH, "CKPTFS_STORE": str(node.store.with_name("other"))}
    done = node("run", node.dir, "--remote", node.remote, "--settle-time", "0.1", "--", *job)
    assert sorted(done.stdout.splitlines()) == [f"rank {rank} resumed from b'1'" for rank in "01"]
    assert done.stderr.count("Set aside run/step_2.npz") == 1


def test_no_worker_starts_without_the_mount(tmp_path):
    command = [DEPLOY / "ckptfs-heal-exec", tmp_path, "touch", tmp_path / "ran"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert done.returncode == 2 and "not a ckptfs mount" in done.stderr and not (tmp_path / "ran").exists()


# Stand-ins for Slurm's commands.
SLURM = {
    "srun": 'echo $$ > step.pid; shift; exec "$@"',
    "scancel": 'kill -TERM "$(cat step.pid)"',
    "squeue": 'echo "${PREEMPTED_AT:-N/A}"',
    "scontrol": 'echo "$@" >> scontrol.log',
}
SAVES_ON_TERM = """
if [ -e "$1/saved" ]; then cat "$1/saved"; exit 7; fi
trap 'echo on time > "$1/saved"; exit 0' TERM
touch started
while :; do sleep 0.05; done
"""


def test_the_slurm_script_saves_requeues_and_resumes_elsewhere(new_node, tmp_path):
    (tools := tmp_path / "tools").mkdir()
    for name, text in SLURM.items():
        (tools / name).write_text(f"#!/bin/sh\n{text}\n")
        (tools / name).chmod(0o755)

    def attempt(number, remote, *options, **env):
        node = new_node()
        top = node.dir.parent / f"ckptfs-{os.getuid()}-42"
        env |= {"LOCAL_SCRATCH": str(node.dir.parent), "PATH": f"{tools}:{PATH}"}
        env |= {"SLURM_JOB_ID": "42", "SLURM_RESTART_COUNT": str(number)}
        node.dir, node.store = top / "mount", top / "store"
        command = [DEPLOY / "slurm-job.sh", remote, *options, "sh", "-c", SAVES_ON_TERM, "sh", "{}"]
        return subprocess.Popen(
            command, cwd=tmp_path, env=os.environ | env, stdout=subprocess.PIPE, text=True
        )

    (tmp_path / "ckptfs.toml").write_text('grace = "6h"')
    first = attempt(0, tmp_path / "remote", "--keep-last", "3", "--config", "ckptfs.toml", "--")
    eventually((tmp_path / "started").exists)
    assert "6h" in next(tmp_path.glob("node0/*/store/config.mounted")).read_text()
    first.send_signal(signal.SIGUSR1)
    assert first.communicate(timeout=60)[0] == "" and first.returncode == 0
    second = attempt(1, tmp_path / "remote")
    assert second.communicate(timeout=60)[0] == "on time\n" and second.returncode == 7
    assert (tmp_path / "scontrol.log").read_text() == "requeue 42\n"
    emptied = attempt(2, tools / "gone", PREEMPTED_AT="2026-01-01T00:00:00")
    assert emptied.communicate(timeout=60)[0] == "" and emptied.returncode == 3
    assert (tmp_path / "scontrol.log").read_text() == "requeue 42\n" * 2


def test_the_sidecar_has_its_config_and_a_policy():
    pod = yaml.safe_load((DEPLOY / "kubernetes-job.yaml").read_text())["spec"]["template"]["spec"]
    (sidecar,) = pod["initContainers"]
    given = cli.commands["mount"].make_context("mount", sidecar["command"][2:] + sidecar["args"]).params
    names = {mount["mountPath"]: mount["name"] for mount in sidecar["volumeMounts"]}
    assert given["keep_last"] == "3"
    assert any(
        v["name"] == names[os.path.dirname(given["config"])] and v["configMap"] for v in pod["volumes"]
    )


def test_the_unprivileged_job_needs_no_fuse():
    pod = yaml.safe_load((DEPLOY / "kubernetes-job-unprivileged.yaml").read_text())["spec"]["template"][
        "spec"
    ]
    (trainer,) = pod["containers"]
    given = cli.commands["run"].make_context("run", trainer["command"][2:] + trainer["args"]).params
    assert given["fuse"] is False and given["command"][0] == "torchrun"
    assert (
        pod["securityContext"]["runAsNonRoot"] and not trainer["securityContext"]["allowPrivilegeEscalation"]
    )
    writable = {mount["mountPath"] for mount in trainer["volumeMounts"]}
    assert {os.path.dirname(given[name]) for name in ("directory", "store")} <= writable


def test_containers_have_shared_memory_for_data_loaders():
    pod = yaml.safe_load((DEPLOY / "kubernetes-job.yaml").read_text())["spec"]["template"]["spec"]
    names = {mount["mountPath"]: mount["name"] for mount in pod["containers"][0]["volumeMounts"]}
    assert "/dev/shm" in names
    (shm,) = (volume["emptyDir"] for volume in pod["volumes"] if volume["name"] == names["/dev/shm"])
    assert shm["medium"] == "Memory" and parse_size(shm["sizeLimit"]) >= 8 << 30
    (docker,) = re.findall(r"docker run [^`]*", (DEPLOY.parent / "docs/guide/deploying.md").read_text())
    assert parse_size(re.search(r"--shm-size (\S+)", docker)[1]) >= 8 << 30


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_units(tmp_path):
    for unit in (*DEPLOY.glob("*.service"), *DEPLOY.glob("*.timer")):
        (tmp_path / unit.name).write_text(unit.read_text().replace("/usr/local/bin/ckptfs", CKPTFS))
    done = subprocess.run(["systemd-analyze", "verify", *tmp_path.iterdir()], capture_output=True, text=True)
    assert done.returncode == 0 and "ckptfs" not in done.stderr, done.stderr
