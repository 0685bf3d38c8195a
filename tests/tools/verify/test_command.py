import errno

import pytest
from support.dataplane import drift, safetensors, weights
from support.mounts import ckptfs
from support.volumes import Volume, flip, restored

from ckptfs.errors import UsageError
from ckptfs_cli.verify import _share_and_path


def test_verify_beside_a_mount(node):
    volume = Volume(node.store, node.remote)
    (node / "run").mkdir()
    for step in (1, 2):
        volume.files[name := f"run/model-{step}.safetensors"] = safetensors(w=drift(weights(1), step))
        (node / name).write_bytes(volume.files[name])
        node.sync()
    first, second = volume.files

    flip(node.store / "hot" / str(volume.version(second).hot))
    assert f"Checkpoint {second}: repairable." in node("verify", "--read-data", node / "run", code=1).stdout
    assert (node / second).read_bytes() == volume.files[second]

    volume.damage(node.remote, first)
    assert (
        f"Checkpoint {second}: lost."
        in ckptfs("verify", "--remote", node.remote, "--read-data", code=1).stdout
    )
    report = node.json("verify", "--read-data", "--repair")
    assert report["checkpoints"] == [{"path": name, "state": "repaired"} for name in volume.files]
    assert restored(node.remote) == volume.files

    node("evict")
    volume.damage(node.remote, second)
    assert node.json("verify", "--read-data", code=1)["files"] == [{"path": second, "state": "lost"}]
    assert node.states() == {first: "durable", second: "damaged"}
    with pytest.raises(OSError) as failed:
        (node / second).read_bytes()
    assert failed.value.errno == errno.EIO


def test_an_outage_is_exit_3(tmp_path, proxy, monkeypatch):
    from ckptfs_lifecycle.tools.verify import remotes, report

    volume = Volume(tmp_path / "store", proxy.url)
    volume.save("a", b"data")
    monkeypatch.setattr(remotes, "RETRY_TIMEOUT", 0)
    proxy.inject(503, times=1000, method="GET", key="packs/")
    with volume.store() as store:
        outcome = report.verify(store, b"", 1, print)
        assert (outcome.exit_code, outcome.found.problems) == (3, [])
        assert not store.catalog.chunks.bad_extents(volume.version("a").id)


def test_the_word_after_read_data_is_a_share_or_the_path():
    assert _share_and_path("5%", None) == (0.05, None)
    assert _share_and_path("100", None) == (1, "100")
    assert _share_and_path("5", "run") == (0.05, "run")
    for bad in ("0%", "101%", "some%"):
        with pytest.raises(UsageError, match="--read-data"):
            _share_and_path(bad, None)
