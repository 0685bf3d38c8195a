"""Causes each fault in docs/guide/runbook.md, and runs its commands. It takes minutes, so CI omits it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.mounts import CKPTFS, eventually
from support.proxy import fault_proxy

from ckptfs.catalog.state import BOOT
from ckptfs.store.store import Store

REPOSITORY = Path(__file__).parents[2]
TRAIN = REPOSITORY / "examples/train.py"
LAST_STEP = 500


def train(directory, steps):
    command = [sys.executable, TRAIN, directory, str(steps)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"), LAST_STEP).stdout.splitlines()[-1]


@pytest.fixture
def page(proxy, tmp_path, undisturbed):
    class Page:
        backup = new_store = ""

        def follow(self, heading, number, node, code=0):
            """Run one block of a section. Each line must succeed, unless it says that it exits 1."""
            text = (REPOSITORY / "docs/guide/runbook.md").read_text().split(f"\n## {heading}\n")[1]
            block = re.findall(r"```sh\n(.*?)```", text.split("\n## ")[0], re.DOTALL)[number]
            block = re.sub(r"(.*?) +# exits 1", r"\1 && exit 99 || test $? = 1", block)
            names = {
                "train.py /mnt/ckpt/llama": f"{TRAIN} {node / 'llama'} {LAST_STEP}",
                "/nvme/ckptfs-new": self.new_store,
                "/nvme/ckptfs": node.store,
                "/mnt/ckpt": node.dir,
                "/nfs": tmp_path / "nfs",
                "s3://team/run7": proxy.url,
                "s3://team-backup/run7": self.backup,
            }
            script = re.sub("|".join(names), lambda found: str(names[found[0]]), block)
            env = os.environ | {"PATH": f"{Path(CKPTFS).parent}:{os.environ['PATH']}"}
            done = subprocess.run(
                ["sh", "-exc", script], env=env, capture_output=True, text=True, timeout=250
            )
            print(done.stderr, done.stdout)
            assert done.returncode == code
            return done.stdout

        def resumes(self, heading, number, node, step):
            said = self.follow(heading, number, node).splitlines()
            assert f"resumed from step {step}" in said and said[-1] == undisturbed

    return Page()


def trained(node, *flags):
    node.mount(*flags)
    assert train(node / "llama", 200).returncode == 0
    node.sync()
    return node


def test_a_lost_node(page, new_node, proxy):
    old = trained(new_node(proxy.url))
    with proxy.outage():
        train(old / "llama", 300)
        old.clear()
    page.resumes("A lost node", 0, new_node(proxy.url), 200)
    page.follow("A lost node", 1, old)
    assert list((old.store / "set-aside").rglob("step_300.npz"))


def test_a_lost_region(page, new_node, proxy, s3_service):
    with s3_service.bucket() as bucket, fault_proxy(bucket) as far:
        node, later = new_node(proxy.url), new_node()
        table = f'[[remote]]\nurl = "{far.url}"\nendpoint = "{far.endpoint}"\n'
        node.configure(table)
        trained(node, "--remote", far.url)
        eventually(lambda: node.json("status")["replicas"][0]["lag"] == 0)
        proxy.down = True
        train(node / "llama", 300)
        page.backup, page.new_store, later.dir = far.url, later.store, node.dir
        page.follow("A lost region", 0, node)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", far.endpoint)
            page.follow("A lost region", 1, node)
            page.resumes("A lost region", 2, node, 300)
            assert set(later.states().values()) == {"durable"}
        later.clear()


def test_an_outage(page, new_node, proxy, tmp_path, undisturbed):
    node = trained(new_node(proxy.url))
    with proxy.outage():
        assert train(node / "llama", LAST_STEP).stdout.splitlines()[-1] == undisturbed
        assert "Check the network" in page.follow("An S3 outage", 0, node)
        page.follow("An S3 outage", 1, node)
    assert train(tmp_path / "nfs/rescue/llama", LAST_STEP).stdout.splitlines()[-1] == undisturbed
    page.follow("An S3 outage", 2, node)
    assert set(node.states().values()) == {"durable"}


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "small", disk], check=True, timeout=30)
    yield disk
    subprocess.run(["umount", "-l", disk], check=True, timeout=30)


def test_a_full_disk(page, small_disk, new_node, proxy):
    node = new_node(proxy.url)
    node.store = small_disk / "store"
    node.mount("--space-wait", "45s")
    with proxy.outage():
        full = train(node / "llama", 3000)
        assert "No space left" in full.stderr
        last = int(re.findall(r"step (\d+):", full.stdout)[-1])
        page.follow("A full disk", 0, node)
        page.follow("A full disk", 1, node)
        assert train(node / "llama", last + 500).returncode == 0, node.log
    assert f"resumed from step {last + 500}" in page.follow("A full disk", 2, node)


@pytest.mark.parametrize("hot", [True, False])
def test_a_damaged_checkpoint(page, new_node, proxy, s3, hot):
    node = trained(new_node(proxy.url))
    before = set(s3.objects())
    train(node / "llama", 300)
    node.sync()
    pack = max((key for key in set(s3.objects()) - before if key.startswith("packs/")), key=s3.objects().get)
    data = s3.read(pack)
    s3.write(pack, data[:100_000] + bytes(1000) + data[101_000:])
    if not hot:
        node("evict")
    page.follow("A damaged checkpoint", 0, node, code=0 if hot else 1)
    page.resumes("A damaged checkpoint", 1, node, 300 if hot else 200)


@pytest.mark.parametrize("in_time", [True, False])
def test_a_power_warning(page, new_node, proxy, in_time):
    node = trained(new_node(proxy.url))
    proxy.down = not in_time
    train(node / "llama", 300)
    page.follow("A power warning", 0, node, code=0 if in_time else 1)
    assert ("local" in page.follow("A power warning", 1, node)) != in_time
    node.clear()
    with Store(node.store) as store:
        store.catalog.set(BOOT, "an earlier boot")
    proxy.down = False
    page.resumes("A power warning", 2, node, 300)
