"""A volume's life in each store other than MinIO, through the commands."""

import os
import signal

import pytest
from support.live import noise
from support.mounts import ckptfs


@pytest.fixture(
    params=["gcs", *(pytest.param(name, marks=pytest.mark.slow) for name in ("azure", "seaweedfs", "garage"))]
)
def url(request):
    return request.getfixturevalue(request.param).url


def save(node, step):
    (node / f"run/step-{step}.bin").write_bytes(noise(3_000_000, step))


def test_a_round_trip_and_a_takeover(url, new_node, tmp_path):
    old, new = new_node(url), new_node(url)
    old.mount()
    (old / "run").mkdir()
    save(old, 1)
    old.sync()
    mover = old.pause("mover")
    save(old, 2)

    new.mount("--takeover")
    assert (new / "run/step-1.bin").read_bytes() == noise(3_000_000, 1)
    save(new, 3)
    new.umount()
    os.kill(mover, signal.SIGCONT)
    old.sync(code=3)

    ckptfs("restore", "run", tmp_path / "out", "--remote", url)
    restored = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert restored == {f"step-{step}.bin": noise(3_000_000, step) for step in (1, 3)}


@pytest.mark.slow
@pytest.mark.parametrize("order", ["gcs azure s3", "azure s3 gcs"])
def test_an_encrypted_volume_outlives_its_cloud(order, request, new_node, tmp_path, monkeypatch):
    primary, *replicas = (request.getfixturevalue(name).url for name in order.split())
    ckptfs("key", "generate", tmp_path / "key")
    monkeypatch.setenv("CKPTFS_KEY_FILE", str(tmp_path / "key"))
    remotes = [word for each in replicas for word in ("--remote", each)]
    first, heir = new_node(primary), new_node(replicas[0])
    ckptfs("doctor", first.dir, "--store", first.store, "--remote", primary, *remotes)
    said = ckptfs("config", "set", "storage_class", "cool", "--remote", primary).stderr
    assert ("does not apply" in said) != primary.startswith("az:")
    first.mount(*remotes)
    (first / "run").mkdir()
    save(first, 1)
    first.umount()  # Unlike `sync`, it waits for the replicas.
    first("gc")
    first("verify", "--read-data")
    first.destroy()

    ckptfs("restore", "run/step-1.bin", tmp_path / "out", "--remote", replicas[1])
    heir.mount("--takeover")
    assert (tmp_path / "out").read_bytes() == (heir / "run/step-1.bin").read_bytes() == noise(3_000_000, 1)
    save(heir, 2)
    heir.umount()
    ckptfs("verify", "--read-data", "--remote", replicas[0])
