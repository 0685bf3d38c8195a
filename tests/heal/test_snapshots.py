"""What reaches the remote, and in which order. Every snapshot that was written is looked at."""

import hashlib
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.mounts import eventually
from support.proxy import Gate
from support.runs import Run, weights

from ckptfs.remote.spec import RemoteSpec
from ckptfs.repository import records
from ckptfs.repository.keys import SNAPSHOTS
from ckptfs.repository.repository import Repository

pytestmark = pytest.mark.slow(on="postgres")


def digest(data):
    return hashlib.sha256(data).digest()


def history(url):
    """The files of each snapshot, oldest first, as their SHA-256 by path."""
    remote, trees = Repository.open(RemoteSpec(str(url))), []
    for key in (found.key for found in remote.objects(SNAPSHOTS) if found.key[-1].isdigit()):
        found = remote.read_records(remote.read_snapshot(key).segments)
        paths = {key[1:]: value for key, (value, _) in found.items() if key[:1] == records.PATH and value}
        versions = {path.decode(): records.decode_entry(value).version for path, value in paths.items()}
        trees.append(
            {
                path: records.decode_version(found[records.version_key(version)][0]).sha256
                for path, version in versions.items()
                if version
            }
        )
    return trees


def test_no_snapshot_mixes_two_saves_or_shows_a_marker_or_pointer_before_its_files(run):
    chance, origin, parts = random.Random(0), {}, ("model.safetensors", "optimizer.safetensors", "DONE")

    def write(name, step, data):
        origin[digest(data)] = step
        with (run / name).open("wb", buffering=0) as file:
            for half in (data[: len(data) // 2], data[len(data) // 2 :]):
                file.write(half)
                if chance.random() < 0.15:
                    run.sync()
        if chance.random() < 0.2:
            run.sync()

    def train():
        for step in range(1, 16):
            for directory in (f"step_{step}", "last"):
                (run / directory).mkdir(exist_ok=True)
                for name in parts:
                    data = str(step).encode() if name == "DONE" else weights((step, name), count=2000)
                    write(f"{directory}/{name}", step, data)
            write("model-last.safetensors", step, weights(step, count=2000))
            write("latest", step, f"step_{step}".encode())
            shutil.rmtree(run / f"step_{step - 1}", ignore_errors=True)

    with ThreadPoolExecutor() as pool:
        training = pool.submit(train)
        while not training.done():  # Cuts at moments that the job did not choose, too.
            run.sync()
        training.result()
    run.sync()

    pointed = set()
    for tree in history(run.node.remote):
        ours = {path: sha for path, sha in tree.items() if path.startswith(f"{run.name}/")}
        assert set(ours.values()) <= origin.keys(), "a snapshot has half of a file"
        steps = {path.partition("/")[2]: origin[sha] for path, sha in ours.items()}
        for directory in {path.partition("/")[0] for path in steps if "/" in path}:
            saves = [steps.get(f"{directory}/{name}") for name in parts]
            assert len(set(saves) - {None}) == 1, steps
            if saves[-1] and saves[-1] >= steps.get("latest", 0):  # Else rotation may be deleting it.
                assert all(saves), steps
        if step := steps.get("latest"):
            assert all(f"step_{step}/{name}" in steps for name in parts), steps
            pointed.add(step)
    assert len(pointed) > 5 and 15 in pointed


def test_with_a_backlog_the_newest_checkpoint_is_durable_first(new_node, proxy):
    node = new_node(proxy.url, proxy.env)
    node.mount("--sha256")
    gate = proxy.inject(Gate(), method="PUT", key="packs/")
    with Run(node, "run") as run:
        run.save("step_1")
        assert gate.reached.wait(60)
        for step in (2, 3, 4):
            run.save(f"step_{step}")
        eventually(lambda: set(run.states().values()) == {"local"})
        gate.opened.set()
        run.sync()
        trees = history(proxy.url)

    def arrival(step):
        return next(n for n, tree in enumerate(trees) if f"run/step_{step}/optimizer.safetensors" in tree)

    assert arrival(4) < min(arrival(2), arrival(3))


def test_remote_durability_is_switched_on_a_live_mount(new_node, proxy):
    node = new_node(proxy.url, proxy.env)
    node.mount("--sha256")
    with Run(node, "run") as run:
        run.save("step_1")
        run.sync()
        gate = proxy.inject(Gate(), times=99, method="PUT", key="packs/")
        run.save("step_2")  # It returns, though nothing gets through.

        node.configure('durability = "remote"')
        run.write("train.log", b"An ordinary file does not wait.")
        run.write("step_3/model.safetensors", weights(3))  # Nor does the first half of a checkpoint.
        last = threading.Thread(target=run.write, args=("step_3/optimizer.safetensors", weights(4)))
        last.start()
        last.join(1.5)
        assert last.is_alive()
        gate.opened.set()
        last.join(100)
        assert history(proxy.url)[-1]["run/step_3/optimizer.safetensors"] == digest(weights(4))
        assert run.states()["step_3"] == "durable"

        for seed in (5, 6):
            run.write("last.safetensors", weights(seed))
            assert history(proxy.url)[-1]["run/last.safetensors"] == digest(weights(seed))
        run.write("latest.tmp", b"step_3")
        (run / "latest.tmp").rename(run / "latest")
        assert "run/latest" in history(proxy.url)[-1]

        node.configure("")
        proxy.inject(Gate(), times=99, method="PUT", key="packs/")
        run.save("step_4")
        assert "run/step_4/model.safetensors" not in history(proxy.url)[-1]
