"""A cluster that starts on a volume whose index it has not loaded."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.indexes import small_index_env
from support.runs import weights
from support.volumes import Volume, restored

from ckptfs.catalog import limits


@pytest.mark.slow
def test_nodes_read_save_and_collect_with_part_of_the_index(new_cluster, tmp_path, primary, monkeypatch):
    monkeypatch.setattr(limits, "INDEX_PART_BYTES", 100)
    volume = Volume(tmp_path / "first", primary)
    with volume.writing() as writing:
        for number in range(12):
            volume.save(f"old-{number}", weights(number), writing)
    nodes = new_cluster(primary, small_index_env(), grace="0", max_unused="0").mount(2)
    assert not nodes[0].opened.catalog.chunks.parts.is_whole()

    reads = [(node, f"old-{number}") for number in range(6) for node in nodes]
    with ThreadPoolExecutor(len(reads)) as pool:
        assert all(pool.map(lambda read: (read[0] / read[1]).read_bytes() == volume.files[read[1]], reads))
    for rank, node in enumerate(nodes):
        volume.files[f"again-{rank}"] = weights(6 + rank)
        (node / f"again-{rank}").write_bytes(weights(6 + rank))
    with (nodes[0] / "old-8").open("ab") as file:
        file.write(b"more")
    volume.files["old-8"] += b"more"
    shutil.move(nodes[1] / "old-9", nodes[1] / "moved")
    volume.files["moved"] = volume.files.pop("old-9")
    for name in ("old-0", "old-6", "old-10"):
        (nodes[1] / name).unlink()
        del volume.files[name]
    for node in nodes:
        node.quick_sync()
    assert restored(primary) == volume.files
    nodes[1]("gc")
    assert restored(primary) == volume.files
    assert {name: (nodes[0] / name).read_bytes() for name in volume.files} == volume.files
