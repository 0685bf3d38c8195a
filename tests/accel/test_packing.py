import sys
from contextlib import closing

import pytest
from accel.host_cupy import HostCupy
from support.dataplane import Node, bf16, directory, drift, safetensors, weights

from ckptfs_accel import open_backend


@pytest.mark.parametrize(("accel", "fault"), [("cuda", None), ("auto", "cudaErrorLaunchFailure")])
def test_what_is_packed_with_the_gpu_is_read_without_one(tmp_path, monkeypatch, accel, fault):
    cupy = HostCupy()
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    backend = open_backend(accel, memory=32 << 20)
    with closing(Node(tmp_path / "node", directory(tmp_path / "remote"))) as node:
        packer, saved = node.packer(backend), []
        for step, master in enumerate([weights(0), drift(weights(0), 1)]):
            data = safetensors(copy=bf16(master), master=master)
            saved.append((node.add(data), data))
            cupy.launches, cupy.fault = 0, fault if step else None
            assert not packer.pack([saved[-1][0]])
            assert (cupy.launches > 0) == (cupy.fault is None)
        monkeypatch.setitem(sys.modules, "cupy", None)
        for source, data in saved:
            assert node.reader.read(node.index.extents(source.version), 0, len(data)) == data
